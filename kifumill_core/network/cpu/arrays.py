"""Arrays as the kernels want them: flat, aligned, and with channels in whole panels of sixteen."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit.wide import WIDTH

Floats = NDArray[np.float32]
Shorts = NDArray[np.int16]

_CACHE_LINE = 64


def whole_panels(channels: int) -> int:
    """So many channels, rounded up to a multiple of sixteen."""
    return -(-channels // WIDTH) * WIDTH


def widened(array: NDArray[Any], *axes: int) -> NDArray[Any]:
    """With zeros at the end of these axes, up to whole panels."""
    padding = [(0, 0)] * array.ndim
    for axis in axes:
        padding[axis] = 0, -array.shape[axis] % WIDTH
    return np.pad(array, padding) if any(after for _, after in padding) else array


def blank(shape: tuple[int, ...], dtype: type = np.float32) -> NDArray[Any]:
    """Uninitialised memory that starts a cache line, so that no panel lies across two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def zeros(size: int, dtype: type = np.float32) -> NDArray[Any]:
    """A flat `blank`, filled."""
    array = blank((size,), dtype)
    array.fill(0)
    return array


def flat_copy(array: NDArray[Any], dtype: type = np.float32) -> NDArray[Any]:
    """The array's items in order, in a flat `blank`."""
    copy = blank(array.shape, dtype)
    copy[...] = array
    return copy.reshape(-1)


def flat(array: NDArray[Any]) -> Floats:
    """The array's items in order, as float32, and with no copy if they lie so already."""
    return np.require(array, np.float32, ["C", "W"]).reshape(-1)
