"""A search thread's own cache of network answers: flat, of fixed size, and free of locks.

Logits go into a ring, oldest overwritten first, so an entry takes only the room that its moves
need. A direct-mapped index finds them by a key that covers the model and all of its inputs.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from generator.search.tree import MOVE_ROOM, Floats, copy_logits
from kifumill_core.jit import inline
from kifumill_core.jit.primitives import prefetch

_ENTRY = np.dtype(
    [("key", np.int64), ("start", np.int64), ("value", np.float32), ("moves", np.int32)], align=True
)
_LOGITS_PER_ENTRY = 48
"""About half a typical position's moves, which keeps the index about half full."""
_WRITTEN, HITS = 0, 1


class Cache(NamedTuple):
    """`entries` is the index, and `ring` holds the logits."""

    entries: NDArray[Any]  # its length is a power of two, or 0 for no cache
    ring: Floats  # its length is a power of two, plus room for one entry to overhang
    counters: NDArray[np.int64]  # logits ever written, and hits


def new_cache(size_bytes: int) -> Cache:
    """The largest that fits."""
    logits = size_bytes // (4 + _ENTRY.itemsize / _LOGITS_PER_ENTRY)
    logits = 1 << int(logits).bit_length() - 1 if logits >= 4 * MOVE_ROOM else 0
    entries = logits and 1 << (logits // _LOGITS_PER_ENTRY).bit_length() - 1
    ring = np.zeros(logits + MOVE_ROOM, np.float32)
    # The counters change at every leaf, so they must share no CPU cache line with another thread's.
    counters = np.zeros(34, np.int64)[16:18]
    return Cache(np.zeros(entries, _ENTRY), ring, counters)


@inline
def expect(cache: Cache, key: int) -> None:
    """Say early that a key will be looked up."""
    if len(cache.entries):
        prefetch(cache.entries, key & len(cache.entries) - 1)


@inline
def recall(cache: Cache, key: int, moves: int, logits: Floats, place: int) -> float:
    """Copy the logits out and give the value, or give -1."""
    if len(cache.entries) == 0:
        return -1.0
    entry, size = cache.entries[key & len(cache.entries) - 1], len(cache.ring) - MOVE_ROOM
    age = cache.counters[_WRITTEN] - entry.start
    if entry.key != key or entry.moves != moves or age > size - MOVE_ROOM:
        return -1.0
    copy_logits(cache.ring, entry.start & size - 1, logits, place, moves)
    cache.counters[HITS] += 1
    return entry.value


@inline
def remember(cache: Cache, key: int, moves: int, logits: Floats, place: int, value: float) -> None:
    """Store a value, and the `moves` logits from `place` on."""
    if len(cache.entries) == 0:
        return
    entry, size = cache.entries[key & len(cache.entries) - 1], len(cache.ring) - MOVE_ROOM
    entry.key, entry.start, entry.value, entry.moves = key, cache.counters[_WRITTEN], value, moves
    copy_logits(logits, place, cache.ring, entry.start & size - 1, moves)
    cache.counters[_WRITTEN] += moves
