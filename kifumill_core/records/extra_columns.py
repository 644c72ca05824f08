"""Columns beyond a game batch's fixed ones. Each names and describes itself.

So a release can store, check and copy games with a column that came after it. To add a column, fill
`Game.extra_columns` and list its name in `USED_COLUMNS`.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.records.game import Game
from kifumill_core.records.values import EXACT
from kifumill_core.system.logs import warn_once

USED_COLUMNS: frozenset[str] = frozenset({EXACT})
MAX_COLUMNS = 32

log = logging.getLogger(__name__)


class StoredColumn(msgspec.Struct):
    """One column of all of a batch's games."""

    dtype: Literal["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
    lengths: list[Annotated[int, msgspec.Meta(ge=0, le=1 << 23)]]
    """How many entries each game has. A game with none lacks the column."""
    data: bytes
    """The games' entries back to back, little-endian."""


_Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_]{1,64}\Z")]
StoredColumns = Annotated[dict[_Name, StoredColumn], msgspec.Meta(max_length=MAX_COLUMNS)]


def pack_columns(games: Sequence[Game]) -> dict[str, StoredColumn]:
    """Raises `msgspec.ValidationError` over a name or a type that could not be read back."""
    packed = {}
    for name in sorted({name for game in games for name in game.extra_columns}):
        whole = np.concatenate(
            [each.extra_columns[name] for each in games if name in each.extra_columns]
        )
        lengths = [len(game.extra_columns.get(name, ())) for game in games]
        packed[name] = {"dtype": whole.dtype.str[1:], "lengths": lengths, "data": whole.tobytes()}
    return msgspec.convert(packed, StoredColumns) if packed else {}


def unpack_columns(stored: dict[str, StoredColumn], games: int) -> list[dict[str, NDArray[Any]]]:
    """Each game's columns. Raises ValueError if one does not fit its lengths."""
    columns: list[dict[str, NDArray[Any]]] = [{} for _ in range(games)]
    for name, column in stored.items():
        whole = np.frombuffer(column.data, f"<{column.dtype}")
        if len(column.lengths) != games or sum(column.lengths) != len(whole):
            raise ValueError(f"column {name} does not fit its games")
        for own, length, end in zip(
            columns, column.lengths, accumulate(column.lengths), strict=True
        ):
            if length:
                own[name] = whole[end - length : end]
        if name not in USED_COLUMNS:
            warn_once(
                log,
                f"games have a column {name} that this kifumill keeps, but neither learns from "
                "nor exports: upgrade it",
            )
    return columns
