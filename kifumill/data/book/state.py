"""The folder BOOK.db.work, from which a book goes on after a kill, or grows further.

| file | holds |
|---|---|
| `plan.json` | a `Plan`, whose format is also that of the other file |
| `searches` | a record for each position that was searched, appended a round at a time |
"""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill.data.output import sync_file
from kifumill.data.stamps import shown
from kifumill_core.shogi.board import BOARD
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored, write_stored

PLAN_FORMAT = 1
_BLOCK = 1 << 14

Searches = NDArray[Any]
"""Records of `record_layout`."""

log = logging.getLogger(__name__)


class Recipe(msgspec.Struct, frozen=True):
    """All that must stay the same while one book grows. Files are given by their SHA-256."""

    model: str
    search: dict[str, Any]
    score_scale: float
    given: str | None
    openings: str | None


class Plan(msgspec.Struct):
    """What a book is grown from, and what has been written of it."""

    format: int
    recipe: Recipe
    model_given: bytes
    """The full path of `--model`."""
    model_file: bytes
    """The file that it stood for. A run folder may publish other models later."""
    written: list[str] = []
    """The SHA-256 of the books last written. Any other file in their place is the user's."""


def record_layout(width: int) -> np.dtype[np.void]:
    """For searches that give up to `width` moves."""
    return np.dtype(
        [
            ("board", BOARD),
            ("ply", "<i4"),
            ("round", "<i4"),
            ("codes", "<u2", (width,)),  # as in `Answers`
            ("scores", "<i2", (width,)),
            ("checksum", "<u4"),  # CRC-32 of the other fields
        ]
    )


class WorkFolder:
    """One command at a time may use it."""

    def __init__(self, book: Path) -> None:
        self.path = book.with_name(f"{book.name}.work")
        self._plan, self._searches = self.path / "plan.json", self.path / "searches"

    def read_plan(self) -> Plan | None:
        remedy = "give the book as --from, and another name as --out"
        plan = read_stored(self._plan, Plan, PLAN_FORMAT, remedy)
        if plan is None and self.has_searches():
            raise KifumillError(f"{shown(self._plan)} is missing: {remedy}")
        return plan

    def write_plan(self, plan: Plan) -> None:
        self.path.mkdir(exist_ok=True)
        write_stored(self._plan, plan)

    def has_searches(self) -> bool:
        return self._searches.exists() and self._searches.stat().st_size > 0

    def append(self, searches: Searches) -> None:
        """Once this returns, they survive a power cut."""
        searches["checksum"] = _checksums(searches)
        with self._searches.open("ab") as file:
            file.truncate(file.tell() - file.tell() % searches.itemsize)  # after a kill in a write
            file.write(searches.tobytes())
            sync_file(file)

    def read_searches(self, width: int) -> Iterator[Searches]:
        """The sound records, in their order and in blocks."""
        if not self.has_searches():
            return
        layout, damaged = record_layout(width), 0
        with self._searches.open("rb") as file:
            while data := file.read(_BLOCK * layout.itemsize):
                searches = np.frombuffer(data, layout, len(data) // layout.itemsize)
                is_sound = searches["checksum"] == _checksums(searches)
                damaged += int(np.count_nonzero(~is_sound))
                yield searches[is_sound]
        if damaged:
            log.warning("%s: left out damaged searches: %d", shown(self._searches), damaged)


def _checksums(searches: Searches) -> NDArray[np.uint32]:
    data, size = searches.tobytes(), searches.itemsize
    sums = [zlib.crc32(data[at : at + size - 4]) for at in range(0, len(data), size)]
    return np.array(sums, np.uint32)
