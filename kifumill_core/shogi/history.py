"""The latest moves of a game, as a recurrent network reads them. `leaves` gives their place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel
from kifumill_core.jit.hashing import emit_hash
from kifumill_core.jit.primitives import WORD, ArrayValue, primitive
from kifumill_core.shogi.encoding import label_of
from kifumill_core.shogi.leaves import HISTORY_OFFSET, HISTORY_PLIES

History = NDArray[np.uint16]
"""HISTORY_PLIES entries, newest first: 1 + a move's policy label, or 0 for no move."""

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
def forget_moves(history: History) -> None:
    """Make it the history of a game's first position."""
    for age in range(HISTORY_PLIES):
        history[age] = 0


@inline
def _remember_label(history: History, label: int, after: History) -> None:
    _push(history, 1 + label, after)


@inline
def remember_move(history: History, move: int, after: History) -> None:
    """Write to `after`, which may be `history` itself, the history after a move in its own view."""
    _remember_label(history, label_of(move), after)


@kernel
def _fill_histories(labels: NDArray[np.uint16], plies: NDArray[np.int64], rows: History) -> None:
    first = 0
    for length in plies:
        for row in range(first + 1, first + length):
            _remember_label(rows[row - 1], labels[row - 1], rows[row])
        first += length


def game_histories(labels: NDArray[np.uint16], plies: Sequence[int]) -> History:
    """The history before each move of several games: (moves, HISTORY_PLIES).

    `labels` holds the policy labels of the games' moves, back to back, and `plies` their lengths.
    """
    if sum(plies) != len(labels):
        raise ValueError(f"games of {sum(plies)} plies cannot have {len(labels)} moves")
    rows = np.zeros((len(labels), HISTORY_PLIES), np.uint16)
    _fill_histories(np.array(labels, np.uint16), np.array(plies, np.int64), rows)
    return rows


@primitive(types.int64)
def history_key(builder: Any, history: ArrayValue) -> Any:
    """A 64-bit hash of a history."""
    return emit_hash(builder, _address(history), 2 * HISTORY_PLIES)


@primitive(types.void)
def write_history(builder: Any, history: ArrayValue, row: ArrayValue) -> None:
    """Put a history in its place in a row of features."""
    place = row.pointer(WORD(HISTORY_OFFSET), _HISTORY, items=2 * HISTORY_PLIES)
    builder.store(builder.load(_address(history), align=2), place, align=1)
