"""Arrays of records that NumPy has no type for, such as those that hold bitboards."""

from typing import Any

from numba.extending import intrinsic

from kifumill_core.jit.primitives import WORD, ArrayValue

RECORD_ROOM = 384
"""The bytes that each record takes up in such an array."""


@intrinsic
def record_at(typing_context: Any, like: Any, memory: Any, index: Any) -> Any:
    """Record `index` of the uint8 array `memory`. It has the type of the record `like`."""
    assert like.size <= RECORD_ROOM

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = ArrayValue(context, builder, memory, values[1])
        offset = builder.mul(values[2], WORD(RECORD_ROOM))
        return array.pointer(offset, context.get_data_type(like), like.size)

    return like(like, memory, index), lower
