"""How the learner takes its memory from the system."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MADV_POPULATE_WRITE = 23  # from Linux 5.14 on
_SLICE_BYTES = 4 << 20
"""Other threads cannot map memory while a slice is taken."""
_AT_ONCE_BYTES = 256 << 20


def reuse_freed_memory() -> None:
    """glibc hands large freed arrays back to the kernel. Refaulting them is a quarter of a step."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def take_pages(arrays: Sequence[np.ndarray]) -> threading.Thread:
    """Back new arrays with real memory, so that a process does not grow as it fills them.

    Gigabytes take many seconds, so the thread that is returned may still be taking them. The arrays
    may be used meanwhile. Where the system has no such call, pages come as they are used.
    """

    def take() -> None:
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        for array in arrays:
            start, end = array.ctypes.data, array.ctypes.data + array.nbytes
            for address in range(start - start % mmap.PAGESIZE, end, _SLICE_BYTES):
                madvise(address, min(_SLICE_BYTES, end - address), _MADV_POPULATE_WRITE)

    thread = threading.Thread(target=take, name="pages", daemon=True)
    thread.start()
    if sum(array.nbytes for array in arrays) <= _AT_ONCE_BYTES:
        thread.join()
    return thread
