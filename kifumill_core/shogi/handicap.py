"""Declaring in a handicap game, where White counts the pieces that were taken off as its own.

YaneuraOu's handicap rule and tsshogi count so. The search does not, as dlshogi does not, so this
only judges a declaration that a record or another engine makes.
"""

from kifumill_core.shogi.board_state import BLACK_DECLARATION_POINTS, DECLARATION_PIECES
from kifumill_core.shogi.pieces import BASE_KIND_MASK, BISHOP, ENEMY, KIND_MASK, KING, ROOK
from kifumill_core.shogi.sfen import Setup

_POINTS_IN_A_SET = 54
_WHITES_ZONE = range(6, 9)  # ranks, from 0


def white_may_declare(position: Setup, in_check: bool) -> bool:
    """Whether White is to move and may declare. With a full set, this is the usual rule."""
    board, hands, white_moves, _ = position
    if in_check or not white_moves:
        return False
    pieces = board.tolist()
    entered = [p for square, p in enumerate(pieces) if p > ENEMY and square % 9 in _WHITES_ZONE]
    if ENEMY + KING not in entered or len(entered) - 1 < DECLARATION_PIECES:
        return False
    blacks_hand, whites_hand = (
        sum(count * _points(kind) for kind, count in enumerate(hand, 1)) for hand in hands.tolist()
    )
    taken_off = _POINTS_IN_A_SET - sum(map(_points, pieces)) - blacks_hand - whites_hand
    return sum(map(_points, entered)) + whites_hand + taken_off >= BLACK_DECLARATION_POINTS - 1


def _points(piece: int) -> int:
    if piece & KIND_MASK in (0, KING):
        return 0
    return 5 if piece & BASE_KIND_MASK in (BISHOP, ROOK) else 1
