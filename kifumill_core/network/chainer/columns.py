"""CUDA kernels in which a thread takes one column: the 81 squares of a sample's channel.

Neighbouring threads take neighbouring channels, so every read and write is contiguous. Threads
share nothing, so the tests can also run a kernel as a plain loop. Each kernel has a twin in NumPy,
of the same name, that takes the same operands and fills the same results.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
"""An array of NumPy or CuPy."""

BLOCK = 128
_PRELUDE = f"""
typedef const float* __restrict__ In;
typedef float* __restrict__ Out;
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__({BLOCK}, 3) \\
    name(long long count, long long channels, __VA_ARGS__)
#define THREAD \\
    const long long i = (long long)blockIdx.x * {BLOCK} + threadIdx.x; if (i >= count) return;
#define EACH(index, end) _Pragma("unroll") for (int index = 0; index < end; ++index)
"""


def blank(like: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """An unfilled array, on the device of `like` and by default of its type."""
    return type(like)(shape, dtype or like.dtype)


def contiguous(array: Array) -> Array:
    """The array, or a copy that a kernel can read."""
    return array if array.flags.c_contiguous else array.copy(order="C")


class Kernel:
    """Call it with the number of threads, the number of channels, and the twin's operands.

    An operand is a contiguous array, None for a null pointer, or an int for a `long long`.
    """

    def __init__(self, source: str, twin: Callable[..., None]) -> None:
        self.source, self.twin, self.name = _PRELUDE + source, twin, twin.__name__.lstrip("_")

    def __call__(self, count: int, channels: int, *operands: Any) -> None:
        if isinstance(operands[0], np.ndarray):
            self.twin(*operands)
        else:
            self._compiled((-(-count // BLOCK),), (BLOCK,), checked(count, channels, *operands))

    @functools.cached_property
    def _compiled(self) -> Any:
        import cupy

        return cupy.RawKernel(self.source, self.name)


def checked(*operands: Any) -> tuple[Any, ...]:
    """As CUDA takes them. A kernel sees only an address, so it could not notice a wrong layout."""
    arguments = []
    for each in operands:
        if each is None or type(each) is int:
            arguments.append(np.int64(each or 0))
        else:
            assert each.flags.c_contiguous and each.itemsize >= 4
            arguments.append(each)
    return tuple(arguments)


def twin_of(source: str) -> Callable[[Callable[..., None]], Kernel]:
    """Pair a NumPy function with the kernel in `source` that has its name, less the underscore."""
    return functools.partial(Kernel, source)
