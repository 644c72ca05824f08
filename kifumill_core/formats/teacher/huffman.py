"""Positions in 32 bytes: Apery's HCP and YaneuraOu's PackedSfen.

Both are a stream of 256 bits, lowest first: the side to move, the two king squares, a code for
every other square, then one for each piece in a hand or out of play (in the "box"). They differ
only in their codes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.formats.text.pieces import FULL_SET, WHITE_PIECE
from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.primitives import WORD, ArrayValue, primitive, stack_array
from kifumill_core.shogi.bitboard import count, lowest
from kifumill_core.shogi.board import (
    BOARD,
    Board,
    copy_board,
    new_board,
    oriented,
    play,
    squares_where,
    turn_round,
)
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import BASE_KIND_MASK, BLACK, KING, PROMOTED
from kifumill_core.shogi.sfen import Setup

Bytes = NDArray[np.uint8]
Words = NDArray[np.int64]

POSITION_BYTES = 32
BOX = 2
"""The third "hand", which holds the pieces that are out of play."""
HAND_BITS = 21
"""Of each of the three hands, in the word that counts their pieces."""
_HAND_SHIFTS = (0, 5, 8, 11, 14, 16, 18, HAND_BITS)  # with room for every piece of each kind
# A symbol below this is a piece on the board. Above it comes 8 x hand + piece kind - 1.
_IN_HAND = 32
_BITS = 8 * POSITION_BYTES
_HAND_ORDER = (0, 1, 2, 3, 6, 4, 5)  # gold comes before bishop and rook
_FIRST_CODE = 15  # the bit after the turn and the kings
_CODED_SQUARES = 79
_WINDOW = 12  # bits that one look-up reads: several squares' codes
# A run packs the bits that it reads, the squares that it covers, and a count for each kind.
_SQUARES_SHIFT, _KINDS_SHIFT, _KIND_BITS = 4, 8, 7
_FULL_SET = sum(pieces << _KIND_BITS * kind for kind, pieces in enumerate(FULL_SET))
_ROOM = 96  # bytes for 81 squares, or for their codes if all are the longest, and a word more
new_room = stack_array(types.uint8, _ROOM)


class Codec(NamedTuple):
    """One format's codes. A symbol is a piece on the board, or a kind in a hand or the box."""

    bits: Words
    """(19, 64): a symbol's code so many times over, as far as that fits in a word."""
    lengths: Bytes
    """(64,): by symbol. A king has no code, and so a length of 0."""
    pairs: NDArray[np.int32]
    """(1024,): by 32 x a square's piece + the one before, 256 x their codes + their length."""
    runs: Words
    """(4096,): the whole codes of up to eight squares that the next twelve bits start with."""
    run_pieces: Words
    """(4096,): a byte for each of those squares."""
    off_board: Words
    """(256,): as a run, the piece off the board that the next eight bits start with, or 0."""
    held: Words
    """(256,): what that piece adds to the word that counts the hands."""


def _codec(board: str, hand: str, box: str) -> Codec:
    """Each text has a code per piece kind, in stream order. c is the colour, p a promotion."""
    spellings = {0: "0"}
    for kind, (on_board, in_hand, boxed) in enumerate(
        zip(board.split(), hand.split(), box.split(), strict=True)
    ):
        spellings[_IN_HAND + 8 * BOX + kind] = boxed
        for side in (0, 1):
            spellings[_IN_HAND + 8 * side + kind] = in_hand.replace("c", str(side))
            piece, coloured = kind + 1 + WHITE_PIECE * side, on_board.replace("c", str(side))
            spellings[piece] = coloured.replace("p", "0")
            if "p" in coloured:
                spellings[piece + PROMOTED] = coloured.replace("p", "1")
    bits, lengths = np.zeros((max(FULL_SET) + 1, 64), np.int64), np.zeros(64, np.uint8)
    pieces, off_board, held = np.zeros((3, 256), np.int64)
    for symbol, spelling in spellings.items():
        lengths[symbol] = length = len(spelling)
        for times in range(1, min(len(bits), 64 // length)):
            bits[times, symbol] = int(spelling[::-1] * times, 2)
        starts_so = slice(bits[1, symbol], None, 1 << length)
        if symbol < _IN_HAND:
            pieces[starts_so] = symbol
        else:
            holder, kind = divmod(symbol - _IN_HAND, 8)
            off_board[starts_so] = length + (1 << _KINDS_SHIFT + _KIND_BITS * kind)
            held[starts_so] = 1 << HAND_BITS * holder + _HAND_SHIFTS[kind]
    second, first = np.divmod(np.arange(1 << 10), _IN_HAND)
    codes = bits[1, first] | bits[1, second] << lengths[first]
    pairs = (codes << 8 | lengths[first] + lengths[second]).astype(np.int32)
    return Codec(bits, lengths, pairs, *_runs(pieces, lengths), off_board, held)


def _runs(pieces: Words, lengths: Bytes) -> tuple[Words, Words]:
    """`Codec.runs` and `run_pieces`, from the piece that each eight bits start with."""
    counts = np.where(pieces > 0, 1 << _KINDS_SHIFT + _KIND_BITS * (pieces - 1 & 7), 0)
    singles = lengths[pieces] + (1 << _SQUARES_SHIFT) + counts
    runs, run_pieces = np.zeros((2, 1 << _WINDOW), np.int64)
    for square in range(8):
        used = runs & 15
        code = np.arange(1 << _WINDOW) >> used & 255
        fits = used + (singles[code] & 15) <= _WINDOW
        runs += fits * singles[code]
        run_pieces += fits * pieces[code] << 8 * square
    return runs, run_pieces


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
    real = start.board.tobytes() + start.hands.tobytes() + bytes([BLACK])
    board = np.frombuffer(bytearray(real), BOARD)
    _encode_game(codec, board, start.turn, moves.copy(), packed)
    return packed


def transcode(source: Codec, target: Codec, rows: Bytes) -> Bytes:
    """(n, 32): the position that each row begins with, packed anew. Zeros for what is none."""
    packed = np.zeros((len(rows), POSITION_BYTES), np.uint8)
    _transcode_all(source, target, rows, new_hands(), packed)
    return packed


def encode_boards(codec: Codec, boards: Boards, wanted: NDArray[np.bool_]) -> Bytes:
    """(n, 32): n boards that face their side to move, packed. Those not `wanted` may be junk."""
    packed = np.zeros((len(boards), POSITION_BYTES), np.uint8)
    _encode_all(codec, boards, wanted, packed)
    return packed


def new_hands() -> Bytes:
    """Room for `decode_row` to put one position's hands."""
    return np.zeros((3, 7), np.uint8)


@primitive(types.int64)
def word_at(builder: Any, data: ArrayValue, at: Any) -> Any:
    """The eight bytes of a uint8 array from `at` on."""
    return builder.load(data.pointer(at, WORD, items=8), align=1)


@primitive(types.void)
def _put_word(builder: Any, data: ArrayValue, at: Any, word: Any) -> None:
    builder.store(word, data.pointer(at, WORD, items=8), align=1)


@inline
def _peek(stream: Bytes, at: int) -> int:
    """At least 57 bits from bit `at` on."""
    return word_at(stream, at >> 3) >> (at & 7)


@inline
def _read_squares(codec: Codec, stream: Bytes, squares: Bytes) -> tuple[int, int]:
    """Put the 79 squares without a king into `squares`, from index 2 on.

    Gives the bit after their codes, and the count of each kind as a run packs them.
    """
    at, done, kinds, bits = _FIRST_CODE, 0, 0, _peek(stream, _FIRST_CODE)
    while True:
        window = np.uint64(bits & (1 << _WINDOW) - 1)
        run, pieces = codec.runs[window], codec.run_pieces[window]
        _put_word(squares, done + 2, pieces)
        if done + (run >> _SQUARES_SHIFT & 15) >= _CODED_SQUARES:
            break
        # Loading from the old place need not wait for the look-up.
        at, bits = at + (run & 15), _peek(stream, at) >> (run & 15)
        done, kinds = done + (run >> _SQUARES_SHIFT & 15), kinds + (run >> _KINDS_SHIFT)
    length = 0  # of the last run, without what it took for squares beyond the board
    for square in range(8):
        piece = np.uint64(pieces >> 8 * square & 31)
        length += signed(codec.lengths[piece]) * (done + square < _CODED_SQUARES)
    return at + length, kinds + (codec.runs[np.uint64(bits & (1 << length) - 1)] >> _KINDS_SHIFT)


@inline
def read_codes(codec: Codec, row: Bytes, squares: Bytes) -> tuple[int, int]:
    """Read the position that `row` begins with, and fill `squares`, which is from `new_room`.

    Gives the bit after its board, or 0 for junk, and one word that counts the pieces in the hands.
    """
    stream = new_room()
    for at in range(0, _ROOM, 8):
        _put_word(stream, at, word_at(row, at) if at < POSITION_BYTES else 0)
    black_king, white_king = row[0] >> 1, row[1] & 127
    if black_king > 80 or white_king > 80 or black_king == white_king:
        return 0, 0
    board_end, kinds = _read_squares(codec, stream, squares)
    at, held, bits = board_end, 0, _peek(stream, board_end)
    while at < _BITS:
        run = codec.off_board[np.uint64(bits & 255)]
        if not run:
            return 0, 0
        held, kinds = held + codec.held[np.uint64(bits & 255)], kinds + (run >> _KINDS_SHIFT)
        at, bits = at + (run & 15), _peek(stream, at) >> (run & 15)
    return board_end if at == _BITS and kinds == _FULL_SET else 0, held


@inline
def decode_row(codec: Codec, row: Bytes, board: Bytes, hands: Bytes) -> bool:
    """Fill (81,) `board` and (3, 7) `hands`, of which the last is the box. False for junk."""
    squares = new_room()
    board_end, held = read_codes(codec, row, squares)
    if not board_end:
        return False
    for hand in range(3):
        for kind in range(7):
            above = held >> HAND_BITS * hand + _HAND_SHIFTS[kind]
            hands[hand, kind] = above & (1 << _HAND_SHIFTS[kind + 1] - _HAND_SHIFTS[kind]) - 1
    black_king, white_king = signed(row[0]) >> 1, signed(row[1]) & 127
    first, second = np.uint8(min(black_king, white_king)), np.uint8(max(black_king, white_king))
    for square in range(81):  # each king moves the squares after it up by one
        before, between, after = squares[square + 2], squares[square + 1], squares[square]
        here = np.uint8(square)
        board[square] = before if here < first else between if here < second else after
    board[black_king], board[white_king] = KING, KING + WHITE_PIECE
    return True


@inline
def _append(stream: Bytes, at: int, pending: int, bits: int, length: int) -> tuple[int, int]:
    """Write up to 56 bits at bit `at`. `pending` has the bits before them in the same byte.

    Gives the next `at` and `pending`.
    """
    word = pending | bits << (at & 7)
    _put_word(stream, at >> 3, word)
    return at + length, word >> ((at & 7) + length & ~7)


@inline
def _off_board(real: Board, hand: int, kind: int) -> int:
    """How many pieces of a kind (from 0) are in Black's hand, in White's or in the `BOX`."""
    if hand != BOX:
        return real.enemy_hand[kind] if hand else real.hand[kind]
    on_board = count(squares_where(real, BASE_KIND_MASK, kind + 1))
    return FULL_SET[kind] - on_board - real.hand[kind] - real.enemy_hand[kind]


@inline
def _encode_row(codec: Codec, board: Board, row: Bytes) -> None:
    """Pack a board that faces its side to move."""
    real, stream = new_board(), new_room()
    if board.turn:
        turn_round(board, real)
    else:
        copy_board(board, real)
    black_king = lowest(squares_where(real, 255, KING))
    white_king = lowest(squares_where(real, 255, KING + WHITE_PIECE))
    at, pending = _append(stream, 0, 0, board.turn | black_king << 1 | white_king << 8, _FIRST_CODE)
    for first in range(0, 80, 4):
        bits = length = 0
        for step in range(0, 4, 2):
            square = np.uint64(first + step)
            two = signed(real.squares[square]) | signed(real.squares[square + np.uint64(1)]) << 5
            pair = signed(codec.pairs[np.uint64(two)])
            bits, length = bits | (pair >> 8) << length, length + (pair & 63)
        at, pending = _append(stream, at, pending, bits, length)
    last = real.squares[80]
    at, pending = _append(stream, at, pending, codec.bits[1, last], codec.lengths[last])
    for hand in range(3):
        if hand == BOX and at == _BITS:
            break
        for place in range(7):
            kind = _HAND_ORDER[place]
            symbol, pieces = np.uint64(_IN_HAND + 8 * hand + kind), _off_board(real, hand, kind)
            length = pieces * signed(codec.lengths[symbol])
            at, pending = _append(
                stream, at, pending, codec.bits[np.uint64(pieces), symbol], length
            )
    for at in range(0, POSITION_BYTES, 8):
        _put_word(row, at, word_at(stream, at))


@inline
def unpack_board(codec: Codec, row: Bytes, hands: Bytes, board: Board) -> bool:
    """As `decode_row`, into a board that faces its side to move."""
    if not decode_row(codec, row, board.squares, hands):
        return False
    for kind in range(7):
        board.hand[kind], board.enemy_hand[kind] = hands[0, kind], hands[1, kind]
    board.turn = BLACK
    if row[0] & 1:
        turn_round(board, board)
    return True


@kernel
def _encode_all(codec: Codec, boards: Boards, wanted: Any, packed: Bytes) -> None:
    for index in range(len(boards)):
        if wanted[index]:
            _encode_row(codec, boards[index], packed[index])


@kernel
def _transcode_all(source: Codec, target: Codec, rows: Bytes, hands: Bytes, packed: Bytes) -> None:
    board = new_board()
    for index in range(len(rows)):
        if unpack_board(source, rows[index], hands, board):
            _encode_row(target, board, packed[index])


@kernel
def _encode_game(codec: Codec, start: Boards, turn: int, moves: Any, packed: Bytes) -> None:
    """`start` is one board in real coordinates, which is overwritten."""
    board = start[0]
    if turn:
        turn_round(board, board)
    for ply in range(len(moves)):
        if ply:
            play(board, oriented(signed(moves[ply - 1]), board.turn), board)
        _encode_row(codec, board, packed[ply])
