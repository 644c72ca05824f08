"""64-bit hashes for kernels. They are primitives because Numba's signed integers may not wrap."""

import hashlib
from typing import Any

from llvmlite import ir
from numba.core import types

from kifumill_core.jit.primitives import WORD, ArrayValue, primitive

_DOUBLE_WORD = ir.IntType(128)


def _secret(index: int) -> Any:
    """A fixed, patternless odd number with its top bit set."""
    digest = hashlib.sha256(f"kifumill {index}".encode()).digest()
    return WORD(int.from_bytes(digest[:8], "little") | 1 << 63 | 1)


def _fold(builder: Any, left: Any, right: Any) -> Any:
    """The two halves of a 128-bit product, combined."""
    product = builder.mul(builder.zext(left, _DOUBLE_WORD), builder.zext(right, _DOUBLE_WORD))
    high = builder.lshr(product, _DOUBLE_WORD(64))
    return builder.xor(builder.trunc(product, WORD), builder.trunc(high, WORD))


@primitive(types.int64)
def mix(builder: Any, left: Any, right: Any) -> Any:
    """A hash of two numbers."""
    first = _fold(builder, builder.xor(left, _secret(-1)), _secret(-2))
    second = _fold(builder, builder.add(first, right), _secret(-3))
    return _fold(builder, second, _secret(-4))


def emit_hash(builder: Any, memory: Any, size: int) -> Any:
    """Instructions that hash `size` bytes, a multiple of 16."""
    words = builder.bitcast(memory, WORD.as_pointer())
    total = WORD(0)
    for index in range(0, size // 8, 2):
        left, right = (
            builder.xor(builder.load(builder.gep(words, [WORD(at)]), align=1), _secret(at))
            for at in (index, index + 1)
        )
        total = builder.add(total, _fold(builder, left, right))
    return _fold(builder, total, _secret(-2))


def bytes_hasher(size: int) -> Any:
    """Make a function that hashes the first `size` bytes of a uint8 array."""

    @primitive(types.int64)
    def hash_bytes(builder: Any, array: ArrayValue) -> Any:
        return emit_hash(builder, array.pointer(WORD(0), WORD, items=size), size)

    return hash_bytes
