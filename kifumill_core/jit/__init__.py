"""The decorators that compile kernels, with their flags in one place.

Kernels run without the GIL and without Numba's allocator: they cannot create arrays, and so they
count no references. Callers pass in all the memory that they use. They check no bounds either, so
input is validated before it reaches one.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from kifumill_core.jit.cache import cache_on_disk
from kifumill_core.jit.linking import RoutineCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

signed: Callable[[Any], int] = cast(Any, np.int64)
"""Widens an integer in a kernel. Numba turns a mix of signed and unsigned into a float."""

_FLAGS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A compiled function that Python may call. It is cached on disk with all that it calls."""
    dispatcher = numba.njit(**_FLAGS)(function)
    cache_on_disk(dispatcher, is_kernel=True)
    return cast(Function, dispatcher)


def routine(function: Function) -> Function:
    """A compiled function that only compiled code may call. Its integer arguments are int64."""
    return cast(Function, _private(function, forceinline=False))


def inline(function: Function) -> Function:
    """A small `routine` that is always merged into its caller."""
    return cast(Function, _private(function, forceinline=True))


def pasted(function: Function) -> Function:
    """Merged into its caller before typing: Numba cannot return a tuple that holds a record."""
    return cast(Function, numba.njit(inline="always")(function))


def _private(function: Callable[..., Any], forceinline: bool) -> Any:
    flags = {**_FLAGS, "no_cpython_wrapper": True, "forceinline": forceinline}
    dispatcher = numba.njit(**flags, pipeline_class=RoutineCompiler)(function)
    cache_on_disk(dispatcher, is_kernel=False)
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: template([_widest(arg) for arg in args], kws)
    return dispatcher


def _widest(kind: Any) -> Any:
    """Numba would compile one copy for each constant and each integer width that callers pass."""
    integer = isinstance(kind, numba.types.Integer)
    return numba.types.int64 if integer else numba.types.unliteral(kind)
