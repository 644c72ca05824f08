"""A position in 96 bytes, always seen by the side to move.

Each move turns the board round. So no rule has a case for each colour, the board is already what
the network wants, and a colour-flipped position is searched identically by construction. Turning
takes a few vector instructions.
"""

from collections.abc import Callable
from typing import Annotated, Any, Protocol

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import inline
from kifumill_core.jit.hashing import emit_hash
from kifumill_core.jit.primitives import BYTE, primitive, stack_record
from kifumill_core.jit.records import UInt8, record_dtype
from kifumill_core.shogi.bitboard import BITS, bitboard_type
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import BASE_KIND_MASK, EMPTY, ENEMY, LAST_SQUARE, PROMOTED


class Board(Protocol):
    """Square 9 x file + rank holds a piece code, with the mover's own side at rank 8."""

    squares: Annotated[NDArray[np.uint8], (np.uint8, 81)]
    hand: Annotated[NDArray[np.uint8], (np.uint8, 7)]  # by kind - 1
    enemy_hand: Annotated[NDArray[np.uint8], (np.uint8, 7)]
    turn: UInt8  # the mover's real colour: only notation and declaring depend on it


BOARD = record_dtype(Board)
board_type = numba.from_dtype(BOARD)
new_board: Callable[[], Board] = stack_record(board_type)

NO_MOVE = 0
_VECTOR = ir.VectorType(BYTE, BOARD.itemsize)
_HANDS_AND_TURN = range(81, BOARD.itemsize)


def _load(builder: Any, board: Any) -> Any:
    return builder.load(builder.bitcast(board, _VECTOR.as_pointer()), align=1)


def _store(builder: Any, value: Any, board: Any) -> None:
    builder.store(value, builder.bitcast(board, _VECTOR.as_pointer()), align=1)


def _shuffle(builder: Any, value: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), len(order))(order))


def _splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), builder.trunc(number, BYTE), BYTE(0))
    return _shuffle(builder, first, [0] * BOARD.itemsize)


@primitive(types.void)
def copy_board(builder: Any, source: Any, target: Any) -> None:
    """Make the board `target` equal to `source`."""
    _store(builder, _load(builder, source), target)


@primitive(types.void)
def turn_round(builder: Any, source: Any, target: Any) -> None:
    """The same pieces with the other side to move."""
    order = [*range(LAST_SQUARE, -1, -1), *range(88, 95), *range(81, 88), 95]
    turned = _shuffle(builder, _load(builder, source), order)
    sides = _VECTOR([ENEMY] * 81 + [0] * len(_HANDS_AND_TURN))
    swaps = builder.select(builder.icmp_unsigned("!=", turned, _VECTOR(None)), sides, _VECTOR(None))
    _store(builder, builder.xor(builder.xor(turned, swaps), _VECTOR([0] * 95 + [1])), target)


@primitive(types.void)
def mirror(builder: Any, source: Any, target: Any) -> None:
    """Swap left and right."""
    order = [9 * (8 - square // 9) + square % 9 for square in range(81)]
    _store(builder, _shuffle(builder, _load(builder, source), [*order, *_HANDS_AND_TURN]), target)


@primitive(bitboard_type)
def squares_where(builder: Any, board: Any, mask: Any, value: Any) -> Any:
    """The squares whose piece code & mask == value."""
    masked = builder.and_(_load(builder, board), _splat(builder, mask))
    equal = builder.icmp_unsigned("==", masked, _splat(builder, value))
    found = builder.zext(builder.bitcast(equal, ir.IntType(BOARD.itemsize)), BITS)
    return builder.and_(found, BITS((1 << 81) - 1))


@primitive(types.int64)
def board_key(builder: Any, board: Any) -> Any:
    """A 64-bit hash of the pieces, the hands and the turn."""
    return emit_hash(builder, board, BOARD.itemsize)


@inline
def target_of(move: int) -> int:
    """The square that a move goes to."""
    return move & 127


@inline
def origin_of(move: int) -> int:
    """A square, or DROP + kind."""
    return move >> 7 & 127


@inline
def oriented(move: int, turn: int) -> int:
    """Convert a move between real coordinates and the mover's view, in either direction."""
    if not turn:
        return move
    origin = origin_of(move)
    origin = origin if origin > DROP else LAST_SQUARE - origin
    return move & PROMOTES | origin << 7 | LAST_SQUARE - target_of(move)


@inline
def piece_after(board: Board, move: int) -> int:
    """The piece that a move leaves on its target."""
    origin = origin_of(move)
    if origin > DROP:
        return origin - DROP
    return board.squares[origin] + (PROMOTED if move & PROMOTES else 0)


@inline
def play(board: Board, move: int, after: Board) -> None:
    """Make a legal move. `after` may be `board` itself."""
    origin, target = origin_of(move), target_of(move)
    piece, captured = piece_after(board, move), board.squares[target]
    turn_round(board, after)
    after.squares[np.uint64(LAST_SQUARE - target)] = ENEMY + piece
    if origin > DROP:
        after.enemy_hand[np.uint64(piece - 1)] -= 1
    else:
        after.squares[np.uint64(LAST_SQUARE - origin)] = EMPTY
        if captured:
            after.enemy_hand[np.uint64((captured & BASE_KIND_MASK) - 1)] += 1
