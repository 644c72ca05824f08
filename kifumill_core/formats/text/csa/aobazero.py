"""AobaZero's comment on a move: `'v=0.550,r=0.410,100,5756FU,60B,2726FU,40C`.

`v` is the mover's chance to win by the search, and `r` by the network alone. Either may be absent.
The total of visits follows, then each move with its count. A letter after a count codes the prior.
"""

import re

from kifumill_core.formats.text.csa.notation import PIECE_NAMES, SQUARES
from kifumill_core.formats.text.kifu import Kifu, Visits, quote
from kifumill_core.formats.text.pieces import WHITE_PIECE
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import GOLD, PAWN, PROMOTED
from kifumill_core.system.errors import KifumillError

MOVE_LIMIT = 513
"""No header states it. A game that reaches it ends in %CHUDAN, and AobaZero learns it as a draw."""

_KINDS = {name: kind for kind, name in enumerate(PIECE_NAMES)}
_OPENING = re.compile(r"'(?:[vr]=-?\d|\d+,\d{4}[A-Z])")
# An atomic group, since in Python 3.11.2 a group with `*+` also swallows a last, partial match.
_COMMENT = re.compile(
    r"'(?:v=(?P<value>-?0(?:\.\d*)?|1(?:\.0*)?)(?:,|$))?(?:r=[-.\d]+(?:,|$))?"
    r"(?:\d+(?P<visits>(?>(?:,\d{4}[A-Z]{2},\d{1,9}[A-Za-z]?)*)),?)?"
)
_VISIT = re.compile(r",(..)(..)(..),(\d+)")


def is_search_comment(text: str) -> bool:
    """Whether a CSA comment starts as AobaZero's do."""
    return bool(_OPENING.match(text))


def read_search_comment(kifu: Kifu, text: str, board: list[int]) -> None:
    """Note the latest move's value and visits. `board` is the 81 squares before that move."""
    if not (comment := _COMMENT.fullmatch(text)):
        raise KifumillError(
            f"{quote(text)} is not AobaZero's value and visits: correct or remove it"
        )
    ply = len(kifu.moves) - 1
    kifu.move_limit = kifu.move_limit or MOVE_LIMIT
    if comment["value"]:
        kifu.values[ply] = max(float(comment["value"]), 0)
    visits = Visits([], [])
    for origin, target, name, count in _VISIT.findall(comment["visits"] or ""):
        if number := int(count):
            visits.codes.append(_code(origin, target, name, board))
            visits.counts.append(number)
    if visits.codes:
        kifu.visits[ply] = visits


def _code(origin: str, target: str, name: str, board: list[int]) -> int:
    """CSA names the piece after the move, so only the board shows whether it promotes."""
    kind, source, square = _KINDS.get(name, 0), SQUARES.get(origin), SQUARES.get(target)
    if square is not None and origin == "00" and PAWN <= kind <= GOLD:
        return square | (DROP + kind) << 7
    if square is not None and source is not None and (standing := board[source] % WHITE_PIECE):
        if kind == standing:
            return square | source << 7
        if kind == standing + PROMOTED:
            return square | source << 7 | PROMOTES
    raise KifumillError(f"the visits name {origin}{target}{name}, which fits no piece: correct it")
