"""Telling whether two packed positions are the same, without unpacking them.

Equal bytes are not the test, because programs write the pieces in hand in different orders. A
position's *identity* is five words: the four of its bits, cleared after the board, and one that
counts the pieces in each hand. Only identities of one codec can be compared.
"""

import numpy as np
from numba.core import types

from kifumill_core.formats.teacher.huffman import (
    BOX,
    HAND_BITS,
    Bytes,
    Codec,
    Words,
    new_room,
    read_codes,
    word_at,
)
from kifumill_core.formats.teacher.plies import Flags
from kifumill_core.jit import inline, kernel, routine
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.primitives import stack_array

WORDS = 5
POSITIVE = (1 << 63) - 1
new_identity = stack_array(types.int64, WORDS)

_PRESENT = 1 << 62  # in the last word, so that no identity is all zeros
_SET_ROWS = 1.5  # of a `PositionSet`, for each position


def identities_of(codec: Codec, rows: Bytes) -> Words:
    """(n, 5), of the positions that the rows begin with. All zeros for bytes that spell none."""
    identities = np.zeros((len(rows), WORDS), np.int64)
    _identify_all(codec, rows, identities)
    return identities


def position_keys(identities: Words, seed: int) -> Words:
    """(n,): a random 63-bit number for each position, which differs with the seed."""
    keys = np.empty(len(identities), np.int64)
    _hash_all(identities, seed, keys)
    return keys


class PositionSet:
    """A hash set of identities, with room for `most` of them."""

    def __init__(self, most: int) -> None:
        self._table = np.zeros((int(_SET_ROWS * most) + 1, WORDS), np.int64)

    @staticmethod
    def size_for(most: int) -> int:
        """In bytes."""
        return int(8 * WORDS * _SET_ROWS * most)

    def add(self, identities: Words) -> None:
        _look_up(self._table, identities, True, np.empty(len(identities), np.bool_))

    def holds(self, identities: Words) -> Flags:
        _look_up(self._table, identities, False, found := np.empty(len(identities), np.bool_))
        return found


@inline
def _identify(codec: Codec, row: Bytes, identity: Words) -> None:
    """Fill in `identity`, unless the bits do not spell one set of pieces with both kings."""
    board_end, held = read_codes(codec, row, new_room())
    if not board_end:
        return
    for word in range(4):
        kept, bits = min(max(board_end - 64 * word, 0), 64), word_at(row, 8 * word)
        identity[word] = bits if kept == 64 else bits & ~(-1 << kept)
    identity[4] = _PRESENT | held & (1 << BOX * HAND_BITS) - 1  # the box follows from the rest


@inline
def _same_identity(first: Words, second: Words) -> bool:
    differences = 0
    for word in range(WORDS):
        differences |= first[word] ^ second[word]
    return differences == 0


@routine
def same_position(codec: Codec, first: Bytes, second: Bytes) -> bool:
    """Whether two rows begin with the same sound position."""
    one, other = new_identity(), new_identity()
    _identify(codec, first, one)
    _identify(codec, second, other)
    return _same_identity(one, other)


@inline
def _hash(identity: Words, seed: int) -> int:
    first, middle = mix(seed, identity[0]), mix(identity[1], identity[2])
    return mix(mix(first, middle), mix(identity[3], identity[4])) & POSITIVE


@kernel
def _identify_all(codec: Codec, rows: Bytes, identities: Words) -> None:
    for index in range(len(rows)):
        _identify(codec, rows[index], identities[index])


@kernel
def _hash_all(identities: Words, seed: int, keys: Words) -> None:
    for index in range(len(keys)):
        keys[index] = _hash(identities[index], seed)


@kernel
def _look_up(table: Words, identities: Words, adds: bool, found: Flags) -> None:
    for index in range(len(identities)):
        identity = identities[index]
        place = _hash(identity, 0) % len(table)
        while table[place, 4] and not _same_identity(table[place], identity):
            place = place + 1 if place + 1 < len(table) else 0
        found[index] = table[place, 4] != 0
        if adds:
            for word in range(WORDS):
                table[place, word] = identity[word]
