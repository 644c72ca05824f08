"""A set of squares as one 128-bit integer, which kernels use like a Python int.

Bit 9 x file + rank stands for a square. `&`, `|`, `^`, `~`, `<<`, `>>` and truth work as usual,
and `for square in squares` goes from the lowest square up.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.imputils import RefType, iternext_impl, lower_constant
from numba.core.types.common import SimpleIteratorType
from numba.extending import lower_builtin, models, register_model, typeof_impl
from numpy.typing import NDArray

from kifumill_core.jit.primitives import WORD, ArrayValue, call_llvm, define, primitive, reserve

BITS = ir.IntType(128)


class Bitboard(Protocol):
    """What a kernel may do with a value of `bitboard_type`."""

    def __and__(self, other: "Bitboard", /) -> "Bitboard": ...
    def __or__(self, other: "Bitboard", /) -> "Bitboard": ...
    def __xor__(self, other: "Bitboard", /) -> "Bitboard": ...
    def __invert__(self) -> "Bitboard": ...
    def __lshift__(self, bits: int, /) -> "Bitboard": ...
    def __rshift__(self, bits: int, /) -> "Bitboard": ...
    def __iter__(self) -> Iterator[int]: ...


Bitboards = list[Bitboard]
"""How kernels annotate a `stack_array` of bitboards."""


class Squares(int):
    """A bitboard constant, made in Python."""

    @classmethod
    def of(cls, squares: Iterable[int]) -> Any:
        """An int to Python, and a `Bitboard` to a kernel."""
        return cls(sum(1 << square for square in set(squares)))

    def __iter__(self) -> Iterator[int]:
        return (square for square in range(81) if self >> square & 1)


def table(bitboards: Iterable[Any]) -> NDArray[np.complex128]:
    """An array for `look_up`. NumPy has no 128-bit integer, so another 16-byte type stands in."""
    return np.frombuffer(b"".join(b.to_bytes(16, "little") for b in bitboards), np.complex128)


class _BitboardType(types.IterableType):
    @property
    def iterator_type(self) -> Any:
        return _iterator_type


class _IteratorType(SimpleIteratorType):
    pass


bitboard_type = _BitboardType("Bitboard")
_iterator_type = _IteratorType("BitboardIterator", types.int64)

register_model(_BitboardType)(lambda owner, kind: models.PrimitiveModel(owner, kind, BITS))
register_model(_IteratorType)(
    lambda owner, kind: models.PrimitiveModel(owner, kind, BITS.as_pointer())
)
typeof_impl.register(Squares)(lambda value, context: bitboard_type)
lower_constant(_BitboardType)(lambda context, builder, kind, value: BITS(int(value)))


def _define_operators() -> None:
    one, two = (bitboard_type,), (bitboard_type, bitboard_type)
    for plain, in_place, emit in (
        (operator.and_, operator.iand, ir.IRBuilder.and_),
        (operator.or_, operator.ior, ir.IRBuilder.or_),
        (operator.xor, operator.ixor, ir.IRBuilder.xor),
    ):
        define(plain, bitboard_type, emit, *two)
        define(in_place, bitboard_type, emit, *two)
    define(operator.invert, bitboard_type, ir.IRBuilder.not_, *one)
    shift = (bitboard_type, types.int64)
    define(operator.lshift, bitboard_type, lambda b, x, n: b.shl(x, b.zext(n, BITS)), *shift)
    define(operator.rshift, bitboard_type, lambda b, x, n: b.lshr(x, b.zext(n, BITS)), *shift)
    define(bool, types.boolean, lambda b, x: b.icmp_unsigned("!=", x, BITS(0)), *one)
    define(operator.not_, types.boolean, lambda b, x: b.icmp_unsigned("==", x, BITS(0)), *one)


_define_operators()


@primitive(types.int64)
def lowest(builder: Any, squares: Any) -> Any:
    """The lowest square of a set that is not empty."""
    zeros = call_llvm(builder, "llvm.cttz.i128", BITS, squares, ir.IntType(1)(1))
    return builder.trunc(zeros, WORD)


@primitive(types.int64)
def highest(builder: Any, squares: Any) -> Any:
    """The highest square of a set, or 0 for an empty one."""
    nonzero = builder.or_(squares, BITS(1))
    zeros = call_llvm(builder, "llvm.ctlz.i128", BITS, nonzero, ir.IntType(1)(1))
    return builder.xor(builder.trunc(zeros, WORD), WORD(127))


@primitive(types.int64)
def count(builder: Any, squares: Any) -> Any:
    """How many squares a set has."""
    return builder.trunc(call_llvm(builder, "llvm.ctpop.i128", BITS, squares), WORD)


@primitive(bitboard_type)
def without_lowest(builder: Any, squares: Any) -> Any:
    """A set without its lowest square, which is empty unless it had two or more."""
    return builder.and_(squares, builder.sub(squares, BITS(1)))


@primitive(bitboard_type)
def up_to_lowest(builder: Any, squares: Any) -> Any:
    """All squares up to and including the set's lowest. Every square for an empty set."""
    return builder.xor(squares, builder.sub(squares, BITS(1)))


@primitive(bitboard_type)
def subtract(builder: Any, left: Any, right: Any) -> Any:
    """The difference of two sets as 128-bit numbers."""
    return builder.sub(left, right)


@primitive(bitboard_type)
def from_word(builder: Any, word: Any) -> Any:
    """A 64-bit integer as the low half of a set."""
    return builder.zext(word, BITS)


@primitive(bitboard_type)
def look_up(builder: Any, entries: ArrayValue, index: Any) -> Any:
    """An entry of an array from `table`."""
    return builder.load(entries.pointer(index, BITS), align=1)


@primitive(types.void)
def write_bytes(builder: Any, array: ArrayValue, offset: Any, squares: Any) -> None:
    """Store all 16 bytes in a uint8 array."""
    builder.store(squares, array.pointer(offset, BITS, items=16), align=1)


@lower_builtin("getiter", _BitboardType)
def _start_iteration(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    remaining = reserve(builder, BITS)
    builder.store(arguments[0], remaining)
    return remaining


@lower_builtin("iternext", _IteratorType)
@iternext_impl(RefType.UNTRACKED)
def _next_square(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    remaining = builder.load(arguments[0])
    more = builder.icmp_unsigned("!=", remaining, BITS(0))
    result.set_valid(more)
    with builder.if_then(more):
        result.yield_(lowest(builder, remaining))
        builder.store(without_lowest(builder, remaining), arguments[0])
