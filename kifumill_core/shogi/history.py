"""The latest moves of a game, as a recurrent network reads them. `leaves` gives their place."""

from typing import Any

from llvmlite import ir
from numba.core import types

from kifumill_core.jit import inline
from kifumill_core.jit.hashing import emit_hash
from kifumill_core.jit.primitives import WORD, ArrayValue, primitive
from kifumill_core.shogi.encoding import label_of
from kifumill_core.shogi.leaves import HISTORY_OFFSET, HISTORY_PLIES

_ENTRY = ir.IntType(16)
_HISTORY = ir.VectorType(_ENTRY, HISTORY_PLIES)


def _address(history: ArrayValue) -> Any:
    return history.pointer(WORD(0), _HISTORY, items=HISTORY_PLIES)


@primitive(types.void)
def _push(builder: Any, history: ArrayValue, entry: Any, after: ArrayValue) -> None:
    old = builder.load(_address(history), align=2)
    order = ir.VectorType(ir.IntType(32), HISTORY_PLIES)([0, *range(HISTORY_PLIES - 1)])
    aged = builder.shuffle_vector(old, old, order)
    new = builder.insert_element(aged, builder.trunc(entry, _ENTRY), WORD(0))
    builder.store(new, _address(after), align=2)


@inline
def remember_move(history: Any, move: int, after: Any) -> None:
    """`after` may be `history` itself."""
    _push(history, 1 + label_of(move), after)


@primitive(types.int64)
def history_key(builder: Any, history: ArrayValue) -> Any:
    return emit_hash(builder, _address(history), 2 * HISTORY_PLIES)


@primitive(types.void)
def write_history(builder: Any, history: ArrayValue, row: ArrayValue) -> None:
    place = row.pointer(WORD(HISTORY_OFFSET), _HISTORY, items=2 * HISTORY_PLIES)
    builder.store(builder.load(_address(history), align=2), place, align=1)
