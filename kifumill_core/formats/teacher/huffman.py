"""Positions in 32 bytes: Apery's HCP and YaneuraOu's PackedSfen.

Both are a stream of 256 bits, lowest first: the side to move, the two king squares, a code for
every other square, then one for each piece in a hand or out of play (in the "box"). They differ
only in their codes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.text.pieces import FULL_SET, WHITE_PIECE
from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import KING, PROMOTED
from kifumill_core.shogi.sfen import Setup

Bytes = NDArray[np.uint8]

POSITION_BYTES = 32
_BITS = 8 * POSITION_BYTES
_HAND_ORDER = (0, 1, 2, 3, 6, 4, 5)  # gold comes before bishop and rook
_BOX = 2  # the third "hand"
# A symbol below this is a piece on the board. Above it comes 8 x hand + piece kind - 1.
_IN_HAND = 32
_NO_SYMBOL = 255


class Codec(NamedTuple):
    """One format's codes. A symbol is a piece on the board, or a kind in a hand or the box."""

    bits: Bytes
    """By symbol: its code."""
    lengths: Bytes
    symbols: Bytes
    """(2, 256): the symbol that the next eight bits start with, on the board and off it."""
    square_lengths: Bytes
    """(256,): the length of that code on the board, which spares the decoder a look-up."""


def _codec(board: str, hand: str, box: str) -> Codec:
    """Each text has a code per piece kind, in stream order. c is the colour, p a promotion."""
    spellings = {0: "0"}
    for kind, (on_board, in_hand, boxed) in enumerate(
        zip(board.split(), hand.split(), box.split(), strict=True)
    ):
        spellings[_IN_HAND + 8 * _BOX + kind] = boxed
        for side in (0, 1):
            spellings[_IN_HAND + 8 * side + kind] = in_hand.replace("c", str(side))
            piece, coloured = kind + 1 + WHITE_PIECE * side, on_board.replace("c", str(side))
            spellings[piece] = coloured.replace("p", "0")
            if "p" in coloured:
                spellings[piece + PROMOTED] = coloured.replace("p", "1")
    bits, lengths = np.zeros(64, np.uint8), np.zeros(64, np.uint8)
    symbols = np.full((2, 256), _NO_SYMBOL, np.uint8)
    for symbol, spelling in spellings.items():
        code = int(spelling[::-1], 2)
        bits[symbol], lengths[symbol] = code, len(spelling)
        symbols[int(symbol >= _IN_HAND), code :: 1 << len(spelling)] = symbol
    return Codec(bits, lengths, symbols, lengths[symbols[0]])


HCP = _codec(
    board="10cp 1100cp 1110cp 1101cp 111110cp 111111cp 11110c",
    hand="00c 1000c 1100c 1010c 111110c 111111c 1110c",
    box="010 10010 11010 10110 1111000 1111010 10111",
)
PACKED_SFEN = _codec(
    board="10pc 1100pc 1101pc 1110pc 111110pc 111111pc 11110c",
    hand="00c 1000c 1010c 1100c 111100c 111110c 1110c",
    box="010 10010 10110 11010 1111010 1111110 11011",
)


def encode_positions(codec: Codec, start: Setup, moves: NDArray[np.uint16]) -> Bytes:
    """(plies, 32): the position before each move of a legal game that has both kings."""
    packed = np.zeros((len(moves), POSITION_BYTES), np.uint8)
    hands = np.zeros((3, 7), np.uint8)
    hands[:_BOX] = start.hands
    _encode_game(codec, start.board.copy(), hands, start.turn, moves.copy(), packed)
    return packed


def transcode(source: Codec, target: Codec, rows: Bytes) -> Bytes:
    """(n, 32): the position that each row begins with, packed anew. Zeros for what is none."""
    packed, board = np.zeros((len(rows), POSITION_BYTES), np.uint8), np.zeros(81, np.uint8)
    _transcode_all(source, target, rows, board, new_hands(), packed)
    return packed


def new_hands() -> Bytes:
    """Room for `decode_row` to put one position's hands."""
    return np.zeros((3, 7), np.uint8)


@inline
def _peek(row: Bytes, at: int) -> int:
    """At least 25 bits from `at`, which is enough for three codes. Past the end they are junk."""
    index = min(at >> 3, POSITION_BYTES - 4)
    word = 0
    for byte in range(4):
        word |= signed(row[np.uint64(index) + np.uint64(byte)]) << 8 * byte
    return word >> (at - 8 * index & 63)


@inline
def _put(row: Bytes, at: int, bits: int, length: int) -> int:
    index, shifted = at >> 3, bits << (at & 7)
    if index < POSITION_BYTES:
        row[index] |= shifted & 255
    if index + 1 < POSITION_BYTES:
        row[index + 1] |= shifted >> 8
    return at + length


@routine
def _missing(board: Bytes, hands: Bytes, kind: int) -> int:
    """How many pieces of a kind (from 0) are neither on the board nor in `hands`."""
    count = FULL_SET[kind]
    for hand in range(3):
        count -= hands[hand, kind]
    for square in range(81):
        count -= board[square] & 7 == kind + 1
    return count


@routine
def decode_row(codec: Codec, row: Bytes, board: Bytes, hands: Bytes) -> bool:
    """Fill (81,) `board` and (3, 7) `hands`, of which the last is the box. False for junk."""
    for hand in range(3):
        for kind in range(7):
            hands[hand, kind] = 0
    black_king, white_king = _peek(row, 1) & 127, _peek(row, 8) & 127
    if black_king > 80 or white_king > 80 or black_king == white_king:
        return False
    at = 15
    for first in range(0, 81, 3):
        bits = _peek(row, at)
        for step in range(3):
            square, code = first + step, np.uint64(bits & 255)
            board[np.uint64(square)] = codec.symbols[0, code]  # any bits start a board code
            is_king = (square == black_king) | (square == white_king)
            length = 0 if is_king else signed(codec.square_lengths[code])
            at, bits = at + length, bits >> length
    board[black_king], board[white_king] = KING, KING + WHITE_PIECE
    while at < _BITS:
        symbol = codec.symbols[1, _peek(row, at) & 255]
        if symbol == _NO_SYMBOL:
            return False
        hands[(symbol - _IN_HAND) >> 3, symbol & 7] += 1
        at += codec.lengths[symbol]
    counts = 0  # a byte for each kind, above one for the kings and the empty squares
    for square in range(81):
        counts += 1 << 8 * (board[square] & 7)
    whole = at == _BITS
    for kind in range(7):
        held = hands[0, kind] + hands[1, kind] + hands[_BOX, kind]
        whole &= (counts >> 8 * kind + 8 & 255) + signed(held) == FULL_SET[kind]
    return whole


@routine
def _encode_row(codec: Codec, board: Bytes, hands: Bytes, turn: int, row: Bytes) -> None:
    """The reverse of `decode_row`, into 32 bytes that are zero."""
    _put(row, 0, turn, 1)
    at = 15
    for square in range(81):
        piece = board[square]
        if piece & 15 == KING:
            _put(row, 1 if piece == KING else 8, square, 7)
        else:
            at = _put(row, at, codec.bits[piece], codec.lengths[piece])
    for hand in range(3):
        for kind in _HAND_ORDER:
            symbol = _IN_HAND + 8 * hand + kind
            for _ in range(hands[hand, kind]):
                at = _put(row, at, codec.bits[symbol], codec.lengths[symbol])


@kernel
def _transcode_all(
    source: Codec, target: Codec, rows: Bytes, board: Bytes, hands: Bytes, packed: Bytes
) -> None:
    for index in range(len(rows)):
        if decode_row(source, rows[index], board, hands):
            _encode_row(target, board, hands, rows[index, 0] & 1, packed[index])


@kernel
def _encode_game(
    codec: Codec, board: Bytes, hands: Bytes, turn: int, moves: NDArray[np.uint16], packed: Bytes
) -> None:
    for kind in range(7):
        hands[_BOX, kind] = _missing(board, hands, kind)
    for ply in range(len(moves)):
        _encode_row(codec, board, hands, turn, packed[ply])
        target, origin = moves[ply] & 127, moves[ply] >> 7 & 127
        if origin > DROP:
            hands[turn, origin - DROP - 1] -= 1
            board[target] = origin - DROP + WHITE_PIECE * turn
        else:
            if board[target]:
                hands[turn, (board[target] & 7) - 1] += 1
            board[target] = board[origin] + (PROMOTED if moves[ply] & PROMOTES else 0)
            board[origin] = 0
        turn ^= 1
