"""The squares that pieces attack, from tables that are built at import."""

import numpy as np

from kifumill_core.jit import inline
from kifumill_core.shogi.bitboard import Bitboard, Squares, highest, look_up, table, up_to_lowest
from kifumill_core.shogi.pieces import (
    BASE_KIND_MASK,
    BISHOP,
    DOWN,
    DOWN_LEFT,
    DOWN_RIGHT,
    ENEMY,
    KIND_MASK,
    LANCE,
    LAST_SQUARE,
    LEFT,
    PROMOTED,
    RIGHT,
    ROOK,
    SILVER,
    SLIDES_OF,
    STEPS_OF,
    UP,
    UP_LEFT,
    UP_RIGHT,
    path,
)


def _ranks(*ranks: int) -> Bitboard:
    return Squares.of(9 * file + rank for file in range(9) for rank in ranks)


NOWHERE, EVERYWHERE = _ranks(), _ranks(*range(9))
FAR_RANK, FAR_TWO_RANKS, FAR_ZONE = _ranks(0), _ranks(0, 1), _ranks(0, 1, 2)
HOME_RANK, HOME_ZONE = _ranks(8), _ranks(6, 7, 8)

_PATHS = [[path(square, direction) for square in range(81)] for direction in range(10)]
_NO_DIRECTION = 8


def _reach(piece: int, square: int, sliding: bool) -> Squares:
    """What a piece attacks on an empty board."""
    kind = piece & KIND_MASK
    seen = LAST_SQUARE - square if piece & ENEMY else square
    squares = [s for way in STEPS_OF.get(kind, ()) for s in _PATHS[way][seen][:1]]
    if sliding:
        squares += [s for way in SLIDES_OF.get(kind, ()) for s in _PATHS[way][seen]]
    return Squares.of(LAST_SQUARE - s if piece & ENEMY else s for s in squares)


def _approach(kind: int, king: int) -> int:
    """Where an own piece must stand for one move to check an enemy king, on an empty board."""
    forms = (kind, kind + PROMOTED) if kind <= SILVER else (kind,)
    origins = 0
    for form in forms:
        for target in _REACHES[81 * (ENEMY + form) + king]:
            origins |= _REACHES[81 * (ENEMY + kind) + target]
    return origins


def _directions() -> np.ndarray:
    directions = np.full((81, 81), _NO_DIRECTION, np.uint8)
    for direction in range(8):
        for square in range(81):
            directions[square, _PATHS[direction][square]] = direction
    return directions


_REACHES = [_reach(piece, square, True) for piece in range(32) for square in range(81)]
_REACH = table(_REACHES)
_STEP = table(_reach(piece, square, False) for piece in range(32) for square in range(81))
_APPROACH = table(
    0 if kind in (BISHOP, ROOK) else _approach(kind, king)
    for kind in range(8)
    for king in range(81)
)
_RAY = table([*(Squares.of(squares) for way in _PATHS[:8] for squares in way), *[0] * 81])
_SQUARE = table(1 << square for square in range(81))
_FROM_SQUARE = table(EVERYWHERE >> square << square for square in range(81))
_DIRECTION = _directions()


@inline
def bit(square: int) -> Bitboard:
    """The set of one square."""
    return look_up(_SQUARE, square)


@inline
def ray(direction: int, square: int) -> Bitboard:
    """From beside a square to the edge of the board."""
    return look_up(_RAY, 81 * direction + square)


@inline
def steps(piece: int, square: int) -> Bitboard:
    """What a piece attacks without sliding."""
    return look_up(_STEP, 81 * piece + square)


@inline
def reach(piece: int, square: int) -> Bitboard:
    """What a piece would attack on an empty board."""
    return look_up(_REACH, 81 * piece + square)


@inline
def approach(kind: int, enemy_king: int) -> Bitboard:
    """Covers every square from which a pawn, lance, knight, silver or gold can move to check."""
    return look_up(_APPROACH, 81 * kind + enemy_king)


@inline
def ray_through(origin: int, other: int) -> Bitboard:
    """The ray from `origin` that passes `other`. Empty if they share no line."""
    return ray(_DIRECTION[np.uint64(origin), np.uint64(other)], origin)


@inline
def between(one: int, other: int) -> Bitboard:
    """The squares strictly between two on a line. Empty if they share none."""
    return ray_through(one, other) & ray_through(other, one)


@inline
def _rising(direction: int, square: int, occupied: Bitboard) -> Bitboard:
    """A slide towards higher squares, up to and including the first blocker."""
    line = ray(direction, square)
    return line & up_to_lowest(line & occupied)


@inline
def _falling(direction: int, square: int, occupied: Bitboard) -> Bitboard:
    line = ray(direction, square)
    return line & look_up(_FROM_SQUARE, highest(line & occupied))


@inline
def lance_slides(side: int, square: int, occupied: Bitboard) -> Bitboard:
    """What a lance of OWN or ENEMY attacks, up to and including the first piece."""
    return _rising(DOWN, square, occupied) if side else _falling(UP, square, occupied)


@inline
def bishop_slides(square: int, occupied: Bitboard) -> Bitboard:
    """The four diagonals, each up to and including its first piece."""
    return (
        _rising(UP_LEFT, square, occupied)
        | _rising(DOWN_LEFT, square, occupied)
        | _falling(UP_RIGHT, square, occupied)
        | _falling(DOWN_RIGHT, square, occupied)
    )


@inline
def rook_slides(square: int, occupied: Bitboard) -> Bitboard:
    """The file and the rank, each way up to and including the first piece."""
    return (
        _rising(DOWN, square, occupied)
        | _rising(LEFT, square, occupied)
        | _falling(UP, square, occupied)
        | _falling(RIGHT, square, occupied)
    )


@inline
def attacks(piece: int, square: int, occupied: Bitboard) -> Bitboard:
    """All that a piece attacks from a square, pieces of its own side included."""
    if piece & BASE_KIND_MASK == BISHOP:
        return steps(piece, square) | bishop_slides(square, occupied)
    if piece & BASE_KIND_MASK == ROOK:
        return steps(piece, square) | rook_slides(square, occupied)
    if piece & KIND_MASK == LANCE:
        return lance_slides(piece & ENEMY, square, occupied)
    return steps(piece, square)


@inline
def forward(side: int, squares: Bitboard) -> Bitboard:
    """The squares one rank further on, for OWN or ENEMY."""
    return (squares & ~HOME_RANK) << 1 if side else (squares & ~FAR_RANK) >> 1
