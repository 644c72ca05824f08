"""Large arrays whose memory is used again once nobody holds them.

The system clears every page of a new array, which costs more than filling a minibatch does.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_REMEMBERED = 4
"""A loop holds one array while the next is made, and a prefetching thread a few more."""


class Recycler:
    """Gives flat arrays of one type. One thread at a time calls it, and any may drop the arrays.

    Every view of an array that it gave keeps that array alive, and so does a tensor made from one.
    So memory is used again only when nothing can read it any more.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._size, self._dtype = 0, np.dtype(dtype)
        self._given: list[tuple[memoryview, weakref.ref[NDArray[Any]]]] = []

    def empty(self, size: int) -> NDArray[Any]:
        """(size,), aligned to a cache line, with any content."""
        if size != self._size:
            self._size, self._given = size, []
        for index in range(len(self._given) - 1, -1, -1):  # the latest is likeliest to be cached
            if self._given[index][1]() is None:
                memory, _ = self._given.pop(index)
                break
        else:
            memory = self._allocate()
            del self._given[: 1 - _REMEMBERED]
        # NumPy makes views refer to this array only because the memory's owner is no array.
        array = np.frombuffer(memory, self._dtype)
        self._given.append((memory, weakref.ref(array)))
        return array

    def _allocate(self) -> memoryview:
        size = self._size * self._dtype.itemsize
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        return block.data[start : start + size]
