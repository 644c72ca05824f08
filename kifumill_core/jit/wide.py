"""Sixteen of a network's channels at once: as float32, as int16, or as int32 sums of products.

Floats and int16 take `+` and `-` with their own kind, and floats take `*`. `load` and `store` go
by the type of their array, which must be flat and writable. Integers wrap around.
"""

import operator
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import types
from numba.extending import models, register_model

from kifumill_core.jit.primitives import ArrayValue, call_llvm, define, primitive

WIDTH = 16
Wide = Any

_INT32 = ir.IntType(32)
_FLOATS, _SHORTS, _SUMS = (
    ir.VectorType(item, WIDTH) for item in (ir.FloatType(), ir.IntType(16), _INT32)
)
_VECTORS = {"WideFloats": _FLOATS, "WideShorts": _SHORTS, "WideSums": _SUMS}
_HALF = ir.VectorType(_INT32, WIDTH // 2)


class _WideType(types.Type):
    pass


_floats, _shorts, _sums = map(_WideType, _VECTORS)
register_model(_WideType)(
    lambda owner, kind: models.PrimitiveModel(owner, kind, _VECTORS[kind.name])
)
define(operator.add, _floats, ir.IRBuilder.fadd, _floats, _floats)
define(operator.sub, _floats, ir.IRBuilder.fsub, _floats, _floats)
define(operator.mul, _floats, ir.IRBuilder.fmul, _floats, _floats)
define(operator.add, _shorts, ir.IRBuilder.add, _shorts, _shorts)
define(operator.sub, _shorts, ir.IRBuilder.sub, _shorts, _shorts)


def load(array: Any, index: int) -> Wide:
    """The sixteen items from `index` on, for which the array must have room."""
    raise NotImplementedError("only kernels can call this")


def store(array: Any, index: int, items: Wide) -> None:
    """The reverse of `load`."""
    raise NotImplementedError("only kernels can call this")


def _define_access(item: Any, kind: _WideType) -> None:
    vector, place = _VECTORS[kind.name], (types.Array(item, 1, "C"), types.int64)

    def emit_load(builder: Any, array: ArrayValue, index: Any) -> Any:
        return builder.load(array.pointer(index, vector, WIDTH), align=2)

    def emit_store(builder: Any, array: ArrayValue, index: Any, items: Any) -> None:
        builder.store(items, array.pointer(index, vector, WIDTH), align=2)

    define(load, kind, emit_load, *place)
    define(store, types.void, emit_store, *place, kind)


_define_access(types.float32, _floats)
_define_access(types.int16, _shorts)


def _repeat(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


@primitive(_floats)
def spread(builder: Any, value: Any) -> Any:
    """A float, sixteen times."""
    return _repeat(builder, value, WIDTH)


@primitive(_floats)
def spread_item(builder: Any, array: ArrayValue, index: Any) -> Any:
    """One float32 of an array, sixteen times."""
    return _repeat(builder, builder.load(array.pointer(index, ir.FloatType())), WIDTH)


@primitive(_floats)
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """left * right + addend, in one instruction where the CPU has it."""
    return call_llvm(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, left, right, addend)


@primitive(_floats)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    """The larger of each two floats, or the right one if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _reduce(builder: Any, floats: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        partners = _SUMS([lane ^ distance for lane in range(WIDTH)])
        floats = combine(builder, floats, builder.shuffle_vector(floats, floats, partners))
    return builder.extract_element(floats, _INT32(0))


@primitive(types.float32)
def largest(builder: Any, floats: Any) -> Any:
    """The largest of the sixteen."""
    return _reduce(builder, floats, maximum)


@primitive(types.float32)
def total(builder: Any, floats: Any) -> Any:
    """The sum of the sixteen."""
    return _reduce(builder, floats, ir.IRBuilder.fadd)


@primitive(_floats)
def to_floats(builder: Any, integers: Any) -> Any:
    """From either kind of integer."""
    return builder.sitofp(integers, _FLOATS)


@primitive(_shorts)
def to_shorts(builder: Any, floats: Any) -> Any:
    """Cut towards 0. The floats must fit."""
    return builder.fptosi(floats, _SHORTS)


@primitive(_sums)
def no_sums(builder: Any) -> Any:
    """Zeros, for `add_pair_products`."""
    return _SUMS(None)


@primitive(_sums)
def add_pair_products(
    builder: Any, sums: Any, pairs: ArrayValue, at: Any, table: ArrayValue, start: Any
) -> Any:
    """Add the dot products of one pair of int16 with sixteen. Ask `has_pair_products` first."""
    pair = builder.load(pairs.pointer(at, _INT32, 2), align=2)
    if has_wide_registers():
        others = builder.load(table.pointer(start, _SUMS, 2 * WIDTH), align=2)
        # LLVM would split its intrinsic for this instruction in two, which halves the speed.
        binding.initialize_native_asmparser()
        kind, operands = (
            ir.FunctionType(_SUMS, [_SUMS] * 3),
            (_repeat(builder, pair, WIDTH), others),
        )
        return builder.asm(kind, "vpdpwssd $3, $2, $0", "=v,0,v,v", [sums, *operands], False)
    repeated, halves = builder.bitcast(_repeat(builder, pair, WIDTH // 2), _SHORTS), []
    for index in (start, builder.add(start, start.type(WIDTH))):
        others = builder.load(table.pointer(index, _SHORTS, WIDTH), align=2)
        halves.append(call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _HALF, repeated, others))
    return builder.add(sums, builder.shuffle_vector(*halves, _SUMS(list(range(WIDTH)))))


def has_pair_products() -> bool:
    """Whether kernels are compiled for a CPU with AVX2."""
    return _compiles_for("avx2")


def has_wide_registers() -> bool:
    """Whether that CPU has AVX-512 with VNNI, whose 32 registers each hold sixteen floats."""
    return _compiles_for("avx512vnni")


def _compiles_for(feature: str) -> bool:
    *_, features = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")
