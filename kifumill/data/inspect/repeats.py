"""Counting the positions that repeat an earlier one, in bounded memory.

While there is room, every position's hash is kept and the count is exact. After that only hashes
that begin with a 0 are kept, then those with two, and so on. Those that are kept are then a known
share of all the different positions, however often each occurs.
"""

import numpy as np
from numpy.typing import NDArray

ROOM = 1 << 22
"""In different positions. Beyond it, their number has a standard error of at most 0.07%."""


class RepeatCounter:
    def __init__(self, room: int = ROOM) -> None:
        self._room = room
        self._parts = [np.zeros(0, np.uint64)]
        self._held = self._positions = self._seen_again = self._zeros = 0

    def add(self, keys: NDArray[np.int64]) -> None:
        """Count (n,) positions, by their hashes."""
        self._positions += len(keys)
        self._parts.append(self._kept(keys.view(np.uint64)))
        self._held += len(self._parts[-1])
        if self._held > self._room + self._room // 2:
            self._compact()

    def count(self) -> tuple[int, bool]:
        """How many positions repeat an earlier one, and whether that is exact."""
        self._compact()
        # Without this, the estimate's error would show repeats in a file that has none.
        estimate = self._positions - (self._held << self._zeros) if self._seen_again else 0
        return max(estimate, self._seen_again), not self._zeros

    def _kept(self, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return keys[keys <= np.uint64((2**64 - 1) >> self._zeros)]

    def _compact(self) -> None:
        keys, self._parts = np.concatenate(self._parts), []
        keys.sort()  # several times as fast as `np.unique`, which hashes
        is_first = np.ones(len(keys), np.bool_)
        is_first[1:] = keys[1:] != keys[:-1]
        keys = keys[is_first]
        self._seen_again += self._held - len(keys)
        while len(keys) > self._room:
            self._zeros += 1
            keys = self._kept(keys)
        self._parts, self._held = [keys], len(keys)
