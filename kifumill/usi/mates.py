"""Whole mating lines, and the answer to `go mate`."""

from collections.abc import Callable

from kifumill_core.shogi.dfpn import MATE, MOST_PLIES, NO_MATE, OUT_OF_NODES
from kifumill_core.shogi.mate_search import MOST_NODES, MateSearch
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.shogi.position import Position

_NODE_BYTES = 40


def short_mate(sfen: str, plies: int = 5) -> list[str]:
    """A shortest mate by checks against the longest defence. Empty if none is within `plies`."""
    if not (check := Position(sfen).find_mate(plies)):
        return []
    checked = _after(sfen, check)
    defences = (
        [move, *short_mate(_after(checked, move), plies - 2)]
        for move in Position(checked).legal_moves()
    )
    return [check, *max(defences, key=len, default=[])]


def _after(sfen: str, move: str) -> str:
    position = Position(sfen)
    position.push(move)
    return position.sfen()


def solve_mate(
    position: Position, size: int, go_on: Callable[[], bool], tell: Callable[[str], None]
) -> str:
    """What follows `checkmate`: the moves, `nomate` or `timeout`. df-pn gets `size` bytes."""
    if line := short_mate(position.sfen()):
        return " ".join(line)
    search = MateSearch(MOST_PLIES, min(size // _NODE_BYTES, MOST_NODES))
    status = search.solve(position.boards, position.trail(), go_on)
    if status == MATE:
        return " ".join(map(move_to_usi, search.line(position.boards)))
    if status == OUT_OF_NODES:
        tell(f"info string gave up after {search.nodes_used:,} nodes: raise USI_Hash")
    return "nomate" if status == NO_MATE else "timeout"
