"""The different positions of one bucket, whose keys come from the positions.

All copies of a common position fall in one bucket, which may then be far larger than memory. So a
bucket is read a chunk at a time, and only each position's first entry is held.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.data.positions.buckets import ENTRY_WORDS, KEY
from kifumill.data.positions.identity import same_position
from kifumill_core.formats.teacher.huffman import Bytes, Codec, Words
from kifumill_core.formats.teacher.plies import Flags
from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.primitives import prefetch

_LOOK_AHEAD = 16


class Distinct:
    """Gives each position a *slot*, counted from 0 in the order in which they are first met.

    `room` is (n, 6), and is overwritten. By a rare chance it is too small, and is then replaced.
    """

    def __init__(self, codec: Codec, room: Words) -> None:
        self._codec, self._room, self._count = codec, room, 0
        self._table = _new_table(room)

    @property
    def entries(self) -> Words:
        """By slot: the position's first entry."""
        return self._room[: self._count]

    def slots(self, chunk: Words) -> tuple[Words, Flags]:
        """For each of (n, 6) entries: its slot, and whether it is the first of its position."""
        slots, is_first = np.empty(len(chunk), np.int64), np.zeros(len(chunk), np.bool_)
        done = 0
        while True:
            held = _Held(self._table, self._room, self._room.view(np.uint8))
            done, self._count = _find_slots(
                self._codec, held, self._count, chunk, chunk.view(np.uint8), done, slots, is_first
            )
            if done == len(chunk):
                return slots, is_first
            self._grow()

    def _grow(self) -> None:
        entries = self.entries
        self._room = np.empty((len(entries) + len(entries) // 4 + 1, ENTRY_WORDS), np.int64)
        self._table, self._count = _new_table(self._room), 0
        self.slots(entries)


class _Held(NamedTuple):
    table: NDArray[np.uint32]
    """A hash table of each slot plus 1. A free place has 0."""
    words: Words
    """The entries by slot, with room for more."""
    bytes: Bytes
    """The same memory."""


def _new_table(room: Words) -> NDArray[np.uint32]:
    return np.zeros(2 * len(room) + 1, np.uint32)


@inline
def _home(key: int, size: int) -> int:
    """A key's high bits chose the bucket, and its lowest may be a flag."""
    return (key >> 1 & (1 << 31) - 1) * size >> 31


@kernel
def _find_slots(
    codec: Codec,
    held: _Held,
    count: int,
    chunk: Words,
    chunk_bytes: Bytes,
    start: int,
    slots: Words,
    is_first: Flags,
) -> tuple[int, int]:
    """Gives the entry at which `held` was full, or the chunk's length, and the new `count`."""
    table, entries, _ = held
    for index in range(start, len(chunk)):
        prefetch(table, _home(chunk[min(index + _LOOK_AHEAD, len(chunk) - 1), KEY], len(table)))
        place = _home(chunk[index, KEY], len(table))
        while table[place]:
            slot, differences = signed(table[place]) - 1, 0
            if entries[slot, KEY] == chunk[index, KEY]:
                for word in range(4):
                    differences |= entries[slot, word] ^ chunk[index, word]
                if not differences or same_position(codec, held.bytes[slot], chunk_bytes[index]):
                    break
            place = place + 1 if place + 1 < len(table) else 0
        if not table[place]:
            if count == len(entries):
                return index, count
            for word in range(ENTRY_WORDS):
                entries[count, word] = chunk[index, word]
            count += 1
            table[place], is_first[index] = count, True
        slots[index] = signed(table[place]) - 1
    return len(chunk), count
