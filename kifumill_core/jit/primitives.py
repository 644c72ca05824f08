"""A short way to teach Numba an operation by writing its LLVM instructions."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numba.np.arrayobj import populate_array

BYTE, WORD = ir.IntType(8), ir.IntType(64)
_STACK_ALIGNMENT = 32


class ArrayValue:
    """A contiguous array that was passed to a primitive."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(kind)(context, builder, value)

    def pointer(self, index: Any, to: Any, items: int = 1) -> Any:
        """The address of flat item `index`, as a pointer to `to`, which spans `items` items."""
        if numba.config.BOUNDSCHECK:
            for end in (index, self._builder.add(index, WORD(items - 1))):
                cgutils.do_boundscheck(self._context, self._builder, end, self._array.nitems)
        return self._builder.bitcast(self._builder.gep(self._array.data, [index]), to.as_pointer())


def define(function: Any, returns: Any, emit: Callable[..., Any], *operands: Any) -> None:
    """Compile a call of `function` as `emit(builder, *arguments)`.

    With `operands`, only a call with those types matches. Integers arrive as 64 bits, floats as
    32, records as pointers and arrays as `ArrayValue`.
    """

    def widened(kind: Any) -> Any:
        if isinstance(kind, types.Integer):
            return types.int64
        return types.float32 if isinstance(kind, types.Float) else unliteral(kind)

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            kinds = tuple(map(widened, arguments))
            return returns(*kinds) if not operands or kinds == operands else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            ArrayValue(context, builder, kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        result = emit(builder, *arguments)
        return context.get_dummy_value() if returns == types.void else result

    infer_global(function, types.Function(Template))
    lower_builtin(function, *(operands or [VarArg(types.Any)]))(lower)


def primitive(returns: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *arguments)` into a function that kernels call with `arguments`."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, returns, emit)
        return emit

    return decorate


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics, whose result has the LLVM type `returns`."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def reserve(builder: Any, kind: Any) -> Any:
    """Uninitialised stack memory that lasts until the function returns."""
    with builder.goto_entry_block():
        slot = builder.alloca(kind)
    slot.align = _STACK_ALIGNMENT
    return slot


class _Struct(types.Record):
    """A record whose members need not be NumPy types."""

    @property
    def dtype(self) -> Any:
        return np.dtype((np.void, self.size))


register_model(_Struct)(models.RecordModel)


def struct_type(members: list[tuple[str, Any, int]]) -> Any:
    """The type of a record for `stack_record`, from each member's name, type and size."""
    fields: list[Any] = []
    offset = 0
    for name, kind, size in members:
        fields.append((name, {"type": kind, "offset": offset}))
        offset += size
    return _Struct(fields, offset, aligned=False)


def stack_record(kind: Any) -> Callable[[], Any]:
    """Make a function that gives a kernel an uninitialised record on its own stack."""
    return primitive(kind)(lambda builder: reserve(builder, ir.ArrayType(BYTE, kind.size)))


def stack_array(item: Any, length: int) -> Callable[[], Any]:
    """Make a function that gives a kernel an uninitialised array on its own stack."""
    kind = types.Array(item, 1, "C")

    @numba.extending.intrinsic
    def allocate(typing_context: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            element = context.get_data_type(item)
            size = WORD(context.get_abi_sizeof(element))
            memory = reserve(builder, ir.ArrayType(element, length))
            array = context.make_array(kind)(context, builder)
            data = builder.bitcast(memory, element.as_pointer())
            populate_array(array, data, [WORD(length)], [size], size, meminfo=None)
            return array._getvalue()

        return kind(), lower

    return allocate


def _emit_prefetch(builder: Any, address: Any) -> None:
    read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)


@primitive(types.void)
def prefetch(builder: Any, array: ArrayValue, index: Any) -> None:
    """Start fetching an item into the CPU's cache."""
    _emit_prefetch(builder, array.pointer(index, BYTE))


@primitive(types.void)
def prefetch_byte(builder: Any, array: ArrayValue, offset: Any) -> None:
    """The same for a byte. It may lie outside the array, since a prefetch never faults."""
    _emit_prefetch(builder, builder.gep(array.pointer(WORD(0), BYTE), [offset]))
