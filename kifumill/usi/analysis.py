"""Reads a search's opinion out of its tree, as USI's `score` and `pv`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from generator.search.tree import DRAWN, LOST, ROOT, WON, Trees
from kifumill_core.formats.scores import to_scores
from kifumill_core.shogi.notation import DROP, move_to_usi

_LAST_SQUARE = 80


class Variation(NamedTuple):
    """A line of USI moves from the root, and its score for the side to move there."""

    score: str
    moves: list[str]


def variations(
    trees: Trees, white_moves: bool, count: int, chosen: str | None = None
) -> list[Variation]:
    """The lines after slot 0's best `count` moves, best first, with any `chosen` move on top."""
    children = _ranked_children(trees, trees.nodes[0, ROOT])
    children.sort(key=lambda child: _usi(child["move"], white_moves) != chosen)
    lines = []
    for child in children[:count]:
        path = [child]
        while later := _ranked_children(trees, path[-1]):
            path.append(later[0])
        lines.append(
            Variation(_score(child), _usi_line([node["move"] for node in path], white_moves))
        )
    return lines


def proof_line(trees: Trees, white_moves: bool) -> list[str]:
    """The mate that df-pn has found in slot 0, against its longest defence."""
    slot = trees.slots[0]
    return _usi_line(slot["line"][: slot["line_length"]], white_moves)


def _ranked_children(trees: Trees, node: Any) -> list[Any]:
    """Those with a value, best first: by proof, then by visits."""
    indices = trees.children[0, node["first_branch"] :][: node["branch_count"]]
    children = trees.nodes[0, indices]
    children = children[children["visits"] > 0]
    proofs = children["proof"]
    merit = children["value_sum"], -children["visits"], proofs == WON, proofs != LOST
    return list(children[np.lexsort(merit)])


def _score(child: Any) -> str:
    if child["proof"] in (WON, LOST):
        return "mate +" if child["proof"] == LOST else "mate -"
    value = 0.5 if child["proof"] == DRAWN else 1 - child["value_sum"] / child["visits"]
    return f"cp {to_scores(np.array([value], np.float32).clip(0, 1))[0]}"


def _usi_line(moves: Sequence[int], white_moves: bool) -> list[str]:
    return [_usi(move, white_moves != bool(ply % 2)) for ply, move in enumerate(moves)]


def _usi(move: int, white: bool) -> str:
    """A tree holds each move as its player sees the board."""
    code = int(move)
    if white:
        target, origin = code & 127, code >> 7 & 127
        turned = origin if origin > DROP else _LAST_SQUARE - origin
        code += (_LAST_SQUARE - 2 * target) + (turned - origin << 7)
    return move_to_usi(code)
