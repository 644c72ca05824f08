"""dlshogi's and AobaZero's input planes and their policy labels, packed as `leaves` describes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.attacks import (
    NOWHERE,
    bishop_slides,
    bit,
    forward,
    lance_slides,
    rook_slides,
    steps,
)
from kifumill_core.shogi.bitboard import Bitboard, Bitboards, bitboard_type, from_word, write_bytes
from kifumill_core.shogi.board import BOARD, mirror, new_board
from kifumill_core.shogi.board_state import (
    BoardState,
    entering_king,
    new_board_state,
    pieces_of,
    set_state,
)
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    DLSHOGI_PAWNS,
    FEATURE_BYTES,
    HAND_LAYOUTS,
    HAND_OFFSET,
    HAND_PLANES,
    MAX_MOVES,
    MORE_PAWNS_OFFSET,
    MOVE_NUMBER_OFFSET,
    PLANE_BYTES,
    SIDE_HAND_PLANES,
    WHITE_BIT,
    Leaves,
    hand_bits,
)
from kifumill_core.shogi.moves import MoveList, list_moves, new_move_list
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import ENEMY, GOLD, JUMP_LEFT, KIND_MASK, OWN, PAWN, path

PACKED_BYTES = BOARD.itemsize

_SIDE_PLANES = BOARD_PLANES // 2
_ATTACK_PLANES, _COUNT_PLANES = 14, 28
_PROMOTING_LABELS, _DROP_LABELS = 10, 20
# dlshogi's hand order has golds before bishops and rooks. Both tuples go by kind - 1.
_HAND_PLANE = (0, 8, 12, 16, 24, 26, 20)
_HAND_CAP = (DLSHOGI_PAWNS, 4, 4, 4, 2, 2, 4)
_SIDE_ENTERING_PLANES = 31
_LAST_EARLY_MOVE, _MOVES_A_PLANE = 190, 40
_LATEST_MOVE = _LAST_EARLY_MOVE + 7 * _MOVES_A_PLANE
"""This move number and all later ones set the last of the eight planes."""
_new_planes = stack_array(bitboard_type, BOARD_PLANES)


def _labels() -> NDArray[np.uint16]:
    labels = np.zeros(2 * PROMOTES, np.uint16)
    for origin in range(81):
        for direction in range(10):
            for target in path(origin, direction)[: 1 if direction >= JUMP_LEFT else 8]:
                labels[origin << 7 | target] = 81 * direction + target
    labels[PROMOTES:] = labels[:PROMOTES] + 81 * _PROMOTING_LABELS
    for kind in range(PAWN, GOLD + 1):
        first = DROP + kind << 7
        labels[first : first + 81] = 81 * (_DROP_LABELS + kind - 1) + np.arange(81)
    return labels


def _mirrored_labels() -> NDArray[np.uint16]:
    swapped = np.array([0, 2, 1, 4, 3, 5, 7, 6, 9, 8])
    kinds = np.concatenate([swapped, _PROMOTING_LABELS + swapped, _DROP_LABELS + np.arange(7)])
    return (81 * kinds[:, None] + np.arange(81).reshape(9, 9)[::-1].ravel()).astype("u2").ravel()


def _move_number_bytes() -> NDArray[np.uint8]:
    late = np.arange(_LAST_EARLY_MOVE + 1, _LATEST_MOVE + 1)
    planes = np.zeros(_LATEST_MOVE + 1, np.uint8)
    planes[late] = 1 << (late - _LAST_EARLY_MOVE) // _MOVES_A_PLANE
    return planes


_MOVE_NUMBER_BYTES = _move_number_bytes()
_LABELS = _labels()
MIRRORED_LABELS = _mirrored_labels()
"""The label that a move has once left and right are swapped."""


@inline
def label_of(move: int) -> int:
    """The policy label of a move in the mover's view."""
    return _LABELS[np.uint64(move)]


@inline
def _note_piece(planes: Bitboards, position: BoardState, square: int, attacked: Bitboard) -> None:
    piece = position.board.squares[square]
    first = np.uint64(_SIDE_PLANES if piece & ENEMY else 0)
    plane = first + np.uint64((piece & KIND_MASK) - 1)
    planes[plane] |= bit(square)
    planes[plane + _ATTACK_PLANES] |= attacked
    once, twice = planes[first + _COUNT_PLANES], planes[first + _COUNT_PLANES + 1]
    planes[first + _COUNT_PLANES + 2] |= twice & attacked
    planes[first + _COUNT_PLANES + 1] = twice | once & attacked
    planes[first + _COUNT_PLANES] = once | attacked


@inline
def _hand_word(hand: NDArray[np.uint8]) -> int:
    bits = 0
    for index in range(7):
        bits |= (1 << min(signed(hand[index]), _HAND_CAP[index])) - 1 << _HAND_PLANE[index]
    return bits


@inline
def _write_more_pawns(hand: NDArray[np.uint8], row: NDArray[np.uint8], offset: int) -> None:
    """The two bytes for the pawns that dlshogi's planes have no room for."""
    bits = (1 << signed(hand[PAWN - 1])) - 1 >> DLSHOGI_PAWNS
    row[np.uint64(offset)], row[np.uint64(offset + 1)] = bits & 255, bits >> 8


@inline
def _entering_bits(position: BoardState, side: int) -> int:
    """As in dlshogi, a side with more than it needs sets no plane."""
    entered, pieces, points = entering_king(position, side)
    bits = 1 if entered else 0
    bits |= 2 << pieces if 0 <= pieces < 10 else 0
    return bits | (2048 << points if 0 <= points < 20 else 0)


@routine
def write_features(position: BoardState, row: NDArray[np.uint8]) -> None:
    """Write one position's planes, as at move number 1. The row's history stays as it is."""
    planes, squares, occupied = _new_planes(), position.board.squares, position.occupied
    for plane in range(BOARD_PLANES):
        planes[plane] = NOWHERE
    for side, first in ((OWN, 0), (ENEMY, _SIDE_PLANES)):
        planes[first] = position.pawns & pieces_of(position, side)
        planes[first + _ATTACK_PLANES] = forward(side, planes[first])
        planes[first + _COUNT_PLANES] = planes[first + _ATTACK_PLANES]
    for square in occupied ^ position.pawns ^ position.lances ^ position.bishops ^ position.rooks:
        _note_piece(planes, position, square, steps(squares[square], square))
    for square in position.lances:
        slides = lance_slides(squares[square] & ENEMY, square, occupied)
        _note_piece(planes, position, square, slides)
    for square in position.bishops:
        slides = bishop_slides(square, occupied)
        _note_piece(planes, position, square, slides | steps(squares[square], square))
    for square in position.rooks:
        slides = rook_slides(square, occupied)
        _note_piece(planes, position, square, slides | steps(squares[square], square))
    for plane in range(BOARD_PLANES):
        write_bytes(row, PLANE_BYTES * plane, planes[plane])

    hands = _hand_word(position.board.hand)
    hands |= _hand_word(position.board.enemy_hand) << SIDE_HAND_PLANES
    hands |= 1 << HAND_PLANES - 1 if position.checkers else 0
    kings = _entering_bits(position, OWN) | _entering_bits(position, ENEMY) << _SIDE_ENTERING_PLANES
    rest = kings | signed(position.board.turn) << WHITE_BIT - HAND_PLANES
    write_bytes(row, HAND_OFFSET, from_word(hands) | from_word(rest) << HAND_PLANES)
    _write_more_pawns(position.board.hand, row, MORE_PAWNS_OFFSET)
    _write_more_pawns(position.board.enemy_hand, row, MORE_PAWNS_OFFSET + 2)


@inline
def move_number_planes(move_number: int) -> int:
    """All that any model sees of a move number, which counts from 1 as in SFEN: eight bits."""
    return signed(_MOVE_NUMBER_BYTES[min(np.uint64(move_number), np.uint64(_LATEST_MOVE))])


@inline
def write_move_number(move_number: int, row: NDArray[np.uint8]) -> None:
    """Put a position's move number in its row of features, after `write_features`."""
    row[MOVE_NUMBER_OFFSET] = move_number_planes(move_number)


def set_move_numbers(features: NDArray[np.uint8], move_numbers: ArrayLike) -> None:
    """`write_move_number` for each of (rows, FEATURE_BYTES), after `encode_positions`."""
    features[:, MOVE_NUMBER_OFFSET] = _MOVE_NUMBER_BYTES.take(np.asarray(move_numbers), mode="clip")


@inline
def write_leaf(position: BoardState, moves: MoveList, n: int, leaves: Leaves, row: int) -> None:
    """Append a position with its `n` legal moves to a batch."""
    write_features(position, leaves.features[row])
    start = leaves.offsets[row]
    for index in range(n):
        leaves.labels[np.uint64(start + index)] = label_of(moves[index])
    leaves.offsets[row + 1] = start + n


@kernel
def _encode(boards: Any, mirrored: Any, leaves: Leaves) -> None:
    position, moves, image = new_board_state(), new_move_list(), new_board()
    leaves.offsets[0] = 0
    for row in range(len(boards)):
        mirror(boards[row], image)
        set_state(image if mirrored[row] else boards[row], position)
        write_leaf(position, moves, list_moves(position, moves), leaves, row)


def encode_positions(
    packed: NDArray[np.uint8], mirrored: NDArray[np.bool_], leaves: Leaves
) -> None:
    """Fill a batch's inputs, all but history and move numbers, from (n, PACKED_BYTES) boards."""
    rows = len(packed)
    if packed.shape[1:] != (PACKED_BYTES,) or len(mirrored) != rows:
        raise ValueError(f"expected (n, {PACKED_BYTES}) positions and n mirror flags")
    if min(len(leaves.features), len(leaves.offsets) - 1, len(leaves.labels) // MAX_MOVES) < rows:
        raise ValueError(f"the batch has no room for {rows} rows")
    boards = np.require(packed, np.uint8, ["C", "W"]).view(BOARD).reshape(rows)
    _encode(boards, np.require(mirrored, np.bool_, ["C", "W"]), leaves)


@kernel
def _unpack(features: Any, boards: Any, hands: Any, places: Any, bits_of_byte: Any) -> None:
    for row in range(len(features)):
        for plane in range(BOARD_PLANES):
            packed, squares = features[row, PLANE_BYTES * plane :], boards[row, plane]
            for index in range(PLANE_BYTES - 1):
                for place in range(8):
                    squares[8 * index + place] = bits_of_byte[packed[index], place]
            squares[80] = packed[PLANE_BYTES - 1] & 1
        for plane in range(hands.shape[1]):
            byte, place = divmod(signed(places[plane]), 8)
            value = bits_of_byte[features[row, HAND_OFFSET + byte], place]
            for square in range(81):
                hands[row, plane, square] = value


_BITS_OF_BYTE = np.ascontiguousarray(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32)


def unpack_planes(
    features: NDArray[np.uint8], input1: NDArray[np.float32], input2: NDArray[np.float32]
) -> None:
    """Expand n rows of bits into the first n of (_, 62, 9, 9) and (_, hand planes, 9, 9) arrays."""
    if (
        features.shape[1:] != (FEATURE_BYTES,)
        or min(len(input1), len(input2)) < len(features)
        or input1.shape[1:] != (BOARD_PLANES, 9, 9)
        or input2.shape[1:] not in [(planes, 9, 9) for planes in HAND_LAYOUTS]
        or not (input1.flags.c_contiguous and input2.flags.c_contiguous)
    ):
        raise ValueError(f"cannot unpack {features.shape} into {input1.shape} and {input2.shape}")
    boards, hands = (planes.reshape(*planes.shape[:2], 81) for planes in (input1, input2))
    rows = np.require(features, np.uint8, ["C", "W"])
    _unpack(rows, boards, hands, hand_bits(input2.shape[1]), _BITS_OF_BYTE)
