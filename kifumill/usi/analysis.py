"""Reads a search's opinion out of its tree, as USI's `score` and `pv`."""

from typing import Any

import numpy as np

from generator.search.tree import LOST, OPEN, ROOT, WON, Trees
from kifumill_core.formats.scores import to_scores
from kifumill_core.shogi.notation import DROP, move_to_usi
from kifumill_core.shogi.position import Position

_LAST_SQUARE = 80


def opinion(trees: Trees, white_moves: bool, chosen: str | None = None) -> tuple[str, list[str]]:
    """Slot 0's score and principal variation, which follows the visits after any `chosen` move."""
    node, line = trees.nodes[0, ROOT], list[str]()
    proof, value = node["proof"], node["value"]
    while node["branch_count"]:
        white = white_moves != bool(len(line) % 2)
        branches = range(node["first_branch"], node["first_branch"] + node["branch_count"])
        children = {branch: trees.nodes[0, trees.children[0, branch]] for branch in branches}
        ranks = {
            branch: (not line and _usi(child, white) == chosen, *_merit(child))
            for branch, child in children.items()
        }
        best = max(ranks, key=ranks.__getitem__)
        value = value if line else trees.means[0, best]
        node = children[best]
        line.append(_usi(node, white))
    if chosen and line[:1] != [chosen]:
        line = [chosen]
    if proof in (WON, LOST):
        return ("mate +" if proof == WON else "mate -"), line
    return f"cp {to_scores(np.array([value if proof == OPEN else 0.5], np.float32))[0]}", line


def _merit(child: Any) -> tuple[bool, bool, int]:
    return bool(child["proof"] == LOST), bool(child["proof"] != WON), int(child["visits"])


def _usi(child: Any, white: bool) -> str:
    """A tree holds each move as its player sees the board."""
    code = int(child["move"])
    if white:
        target, origin = code & 127, code >> 7 & 127
        turned = origin if origin > DROP else _LAST_SQUARE - origin
        code += (_LAST_SQUARE - 2 * target) + (turned - origin << 7)
    return move_to_usi(code)


def mating_line(sfen: str, plies: int = 5) -> list[str]:
    """A shortest mate by checks against the longest defence. Empty if none is within `plies`."""
    if not (check := Position(sfen).find_mate(plies)):
        return []
    checked = _after(sfen, check)
    defences = (
        [move, *mating_line(_after(checked, move), plies - 2)]
        for move in Position(checked).legal_moves()
    )
    return [check, *max(defences, key=len, default=[])]


def _after(sfen: str, move: str) -> str:
    position = Position(sfen)
    position.push(move)
    return position.sfen()
