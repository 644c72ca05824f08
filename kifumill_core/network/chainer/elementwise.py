"""Elementwise arithmetic written once: NumPy runs it as it stands, and CuPy as a single kernel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def fused(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `formula(xp, array, ...)` into a function of `(array, ...)`.

    The operands are arrays that broadcast together, and scalars. A formula may change its arrays in
    place, which spares NumPy a temporary. Give scalars the arrays' own type: CuPy 13 chooses a type
    by a Python number's size, so a float32 array over an int above 65,535 is float64.
    """

    @functools.cache
    def kernel() -> Callable[..., Any]:
        import cupy

        return cupy.fuse(kernel_name=formula.__name__)(lambda *operands: formula(cupy, *operands))

    @functools.wraps(formula)
    def apply(*operands: Any) -> Any:
        if isinstance(operands[0], np.ndarray):
            return formula(np, *operands)
        return kernel()(*operands)

    return apply
