"""Eight float32 values in one register.

The compiler's own vectoriser does not find an argmax, and leaves the short loops of a search node
to its scalar remainder. Lanes take `+`, `-`, `*` and `/`, with each other.
"""

import math
import operator
from typing import Any, Protocol

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from kifumill_core.jit.primitives import ArrayValue, define, primitive

WIDTH = 8


class Lanes(Protocol):
    """What a kernel may do with eight values at once, beside the functions below."""

    def __add__(self, other: "Lanes", /) -> "Lanes": ...
    def __sub__(self, other: "Lanes", /) -> "Lanes": ...
    def __mul__(self, other: "Lanes", /) -> "Lanes": ...
    def __truediv__(self, other: "Lanes", /) -> "Lanes": ...


_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda owner, kind: models.PrimitiveModel(owner, kind, _FLOATS))
define(operator.add, _lanes, ir.IRBuilder.fadd, _lanes, _lanes)
define(operator.sub, _lanes, ir.IRBuilder.fsub, _lanes, _lanes)
define(operator.mul, _lanes, ir.IRBuilder.fmul, _lanes, _lanes)
define(operator.truediv, _lanes, ir.IRBuilder.fdiv, _lanes, _lanes)


def _constant(value: float) -> Any:
    return _FLOATS([float(value)] * WIDTH)


@primitive(_lanes)
def spread(builder: Any, value: Any) -> Any:
    """A float in every lane."""
    first = builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


@primitive(_lanes)
def lane_numbers(builder: Any) -> Any:
    """0 to 7."""
    return _FLOATS([float(lane) for lane in range(WIDTH)])


@primitive(_lanes)
def load(builder: Any, array: ArrayValue, index: Any) -> Any:
    """The eight floats from `index` on, for which the array must have room."""
    return builder.load(array.pointer(index, _FLOATS, items=WIDTH), align=4)


@primitive(types.void)
def store(builder: Any, array: ArrayValue, index: Any, lanes: Any) -> None:
    """The reverse of `load`."""
    builder.store(lanes, array.pointer(index, _FLOATS, items=WIDTH), align=4)


@primitive(_lanes)
def where_greater(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if `left` > `right`, and else `otherwise`."""
    return builder.select(builder.fcmp_ordered(">", left, right), then, otherwise)


@primitive(_lanes)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    """The larger of the two in each lane."""
    return where_greater(builder, left, right, left, right)


def _reduce(builder: Any, lanes: Any, combine: Any) -> Any:
    """In a fixed order, so that a sum is the same on every CPU."""
    for distance in (4, 2, 1):
        partners = _INTEGERS([lane ^ distance for lane in range(WIDTH)])
        lanes = combine(builder, lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, ir.IntType(32)(0))


@primitive(types.float32)
def largest(builder: Any, lanes: Any) -> Any:
    """The largest of the eight, as a float."""
    return _reduce(builder, lanes, maximum)


@primitive(types.float32)
def total(builder: Any, lanes: Any) -> Any:
    """The sum of the eight, as a float."""
    return _reduce(builder, lanes, ir.IRBuilder.fadd)


@primitive(_lanes)
def exp(builder: Any, lanes: Any) -> Any:
    """For values up to 0, to 3e-6. Anything below -80 counts as -80."""
    power = builder.fmul(maximum(builder, lanes, _constant(-80)), _constant(1 / math.log(2)))
    whole = builder.fptosi(builder.fsub(power, _constant(0.5)), _INTEGERS)
    rest = builder.fsub(power, builder.sitofp(whole, _FLOATS))
    series = _constant(math.log(2) ** 6 / math.factorial(6))
    for term in range(5, -1, -1):
        coefficient = _constant(math.log(2) ** term / math.factorial(term))
        series = builder.fadd(builder.fmul(series, rest), coefficient)
    exponent = builder.shl(whole, _INTEGERS([23] * WIDTH))
    return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponent), _FLOATS)
