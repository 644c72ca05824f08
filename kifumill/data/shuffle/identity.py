"""Telling whether two packed positions are the same, without unpacking them.

Equal bytes are not the test, because programs write the pieces in hand in different orders. A
position's *identity* is five words: the four of its bits, cleared after the board, and one that
counts the pieces in each hand.
"""

from typing import NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.formats.teacher.huffman import Bytes, Codec
from kifumill_core.formats.text.pieces import FULL_SET
from kifumill_core.jit import inline, signed
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.primitives import stack_array

Words = NDArray[np.int64]

WORDS = 5
new_identity = stack_array(types.int64, WORDS)

_WINDOW = 12  # bits that one look-up reads: several squares' codes
_IN_HAND = 32  # the first symbol of a piece off the board, as in `huffman`
_PRESENT = 1 << 62  # in the last word, so that no identity is all zeros
_HAND_BITS = (5, 3, 3, 3, 2, 2, 3)  # enough for every piece of each kind
# A step packs the bits that it reads, the squares that it covers, and a count for each kind.
_SQUARES_SHIFT, _KINDS_SHIFT, _KIND_BITS = 4, 8, 7
_FULL_SET = sum(int(count) << _KIND_BITS * kind for kind, count in enumerate(FULL_SET))


class Steps(NamedTuple):
    """What the next bits of a position hold. Each table is indexed by those bits."""

    squares: Words
    """(4096,): as many whole codes of squares as fit in twelve bits."""
    square: Words
    """(256,): one square."""
    off_board: Words
    """(256,): one piece in a hand or out of play. 0 if no code starts so."""
    hand_count: Words
    """(256,): what that piece adds to an identity's last word."""


def steps_of(codec: Codec) -> Steps:
    """The tables for HCP's or PackedSfen's codes."""
    on_board, off_board = codec.symbols.astype(np.int64)
    lengths = codec.lengths.astype(np.int64)
    piece = np.where(on_board > 0, 1 << _KINDS_SHIFT + _KIND_BITS * (on_board - 1 & 7), 0)
    square = lengths[on_board] + (1 << _SQUARES_SHIFT) + piece
    squares, bits = np.zeros(1 << _WINDOW, np.int64), np.arange(1 << _WINDOW)
    for _ in range(_WINDOW):
        used = squares & 15
        step = square[bits >> used & 255]
        squares += np.where(used + (step & 15) <= _WINDOW, step, 0)

    steps = Steps(squares, square, np.zeros(256, np.int64), np.zeros(256, np.int64))
    for code in np.flatnonzero(off_board < len(lengths)):
        hand, kind = divmod(off_board[code] - _IN_HAND, 8)
        steps.off_board[code] = lengths[off_board[code]] + (1 << _KINDS_SHIFT + _KIND_BITS * kind)
        if hand < 2:
            steps.hand_count[code] = 1 << hand * sum(_HAND_BITS) + sum(_HAND_BITS[:kind])
    return steps


@inline
def _bits_at(row: Bytes, at: int) -> int:
    index = np.uint32(at >> 3)
    three = signed(row[index]) | signed(row[index + 1]) << 8 | signed(row[index + 2]) << 16
    return three >> (at & 7)


@inline
def identify(steps: Steps, row: Bytes, words: Words, identity: Words) -> bool:
    """Fill in `identity`. False if the bits do not spell one set of pieces with both kings.

    `row` and `words` are one position as bytes and as words, with at least 3 bytes after it.
    """
    black_king, white_king = words[0] >> 1 & 127, words[0] >> 8 & 127
    at, left, pieces = 15, 79, 0
    while left and at <= 256:
        bits = _bits_at(row, at)
        step = steps.squares[np.uint32(bits & (1 << _WINDOW) - 1)]
        if step >> _SQUARES_SHIFT & 15 > left:
            step = steps.square[np.uint32(bits & 255)]
        at, left = at + (step & 15), left - (step >> _SQUARES_SHIFT & 15)
        pieces += step >> _KINDS_SHIFT
    for word in range(4):
        kept = min(max(at - 64 * word, 0), 64)
        identity[word] = words[word] if kept == 64 else words[word] & ~(-1 << kept)
    hands = _PRESENT
    while at < 256:
        bits = _bits_at(row, at) & 255
        step = steps.off_board[np.uint32(bits)]
        if step == 0:
            return False
        at, pieces = at + (step & 15), pieces + (step >> _KINDS_SHIFT)
        hands += steps.hand_count[np.uint32(bits)]
    identity[4] = hands
    kings = max(black_king, white_king) <= 80 and black_king != white_king
    return kings and at == 256 and left == 0 and pieces == _FULL_SET


@inline
def same_identity(first: Words, second: Words) -> bool:
    """Whether two identities are of the same position."""
    differences = 0
    for word in range(WORDS):
        differences |= first[word] ^ second[word]
    return differences == 0


@inline
def hash_identity(identity: Words, seed: int) -> int:
    """A 64-bit hash, which differs with the seed."""
    return mix(
        mix(mix(seed, identity[0]), mix(identity[1], identity[2])), mix(identity[3], identity[4])
    )


@inline
def place_in(table: Words, identity: Words) -> int:
    """The row of a hash set, (rows, 5) and never full, that holds an identity or is free for it."""
    place = (hash_identity(identity, 0) & (1 << 63) - 1) % len(table)
    while table[place, 4] and not same_identity(table[place], identity):
        place = place + 1 if place + 1 < len(table) else 0
    return place
