"""Reading one start position by its number, from a user's file or from an index.

Each is one positioned read. A memory map would count every page that it has touched, and its
neighbours, as the process's memory, and would kill the process if the file were cut short.
"""

import os
import struct
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from kifumill_core.formats.books import ybb
from kifumill_core.formats.imported import NO_POSITION
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.formats.teacher.table import POSITION_FORMATS
from kifumill_core.formats.text.kifu import replay
from kifumill_core.formats.text.usi_lines import parse_usi_line
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

LINES = ""
"""As a `Stretch.extension`: text."""
_BOUNDS = struct.Struct("<2Q")
LAYOUTS = POSITION_FORMATS | {ybb.EXTENSION: ybb.ENTRIES}
"""By extension: the formats whose roots are records of one size."""


class BadRootError(KifumillError):
    """One record is no position, or breaks a rule."""


class Stretch(msgspec.Struct, frozen=True, array_like=True):
    """The roots that came from one file of the user's."""

    label: str
    extension: str
    """A key of `LAYOUTS`, or `LINES`."""
    start: int
    """The offset of its first record, or the number of its first entry among the lines."""
    count: int


class RandomAccessFile:
    """With `stays_open`, it can still be read after it is deleted or replaced. For any thread."""

    def __init__(self, path: Path, stays_open: bool = True) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY) if stays_open else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes."""
        if self._descriptor is None:
            return RandomAccessFile(self._path).read(offset, size)
        if len(data := os.pread(self._descriptor, size, offset)) < size:
            raise KifumillError(f"{self._path} was cut short while in use: start again")
        return data


class RootFile:
    """Stretches of roots, numbered from 0 through all of them.

    Fixed-size records lie in `records`. An entry of `lines` is a line's number, a space and its
    text, and `ends` holds 0 and then each entry's end, as u64.
    """

    def __init__(
        self,
        stretches: Sequence[Stretch],
        records: RandomAccessFile,
        lines: RandomAccessFile | None = None,
        ends: RandomAccessFile | None = None,
    ) -> None:
        self._stretches, self._records, self._lines, self._ends = stretches, records, lines, ends
        self._firsts = list(accumulate((each.count for each in stretches), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def position(self, number: int) -> Position:
        """The root after its moves. Raises `BadRootError`, which names its file and place."""
        index = bisect_right(self._firsts, number) - 1
        stretch, within = self._stretches[index], number - self._firsts[index]
        if stretch.extension == LINES:
            line, text = self._entry(stretch.start + within).split(" ", 1)
            place = f"line {line}"
        else:
            layout, place = LAYOUTS[stretch.extension], f"record {within + 1}"
            record = self._records.read(
                stretch.start + within * layout.record_bytes, layout.record_bytes
            )
        try:
            return play_line(text) if stretch.extension == LINES else _unpack(layout, record)
        except KifumillError as error:
            raise BadRootError(f"{stretch.label}, {place}: {error}") from None

    def _entry(self, number: int) -> str:
        assert self._lines and self._ends
        start, end = _BOUNDS.unpack(self._ends.read(8 * number, _BOUNDS.size))
        return self._lines.read(start, end - start).decode(errors="replace")


def play_line(line: str) -> Position:
    """The position after a USI `position` line or a bare SFEN, checked against the rules."""
    position, fault = replay(parse_usi_line(line))
    if fault is not None:
        raise KifumillError(fault.cause)
    assert position is not None
    return position


def _unpack(layout: PositionFormat, data: bytes) -> Position:
    if not (sfen := layout.sfen(data)):
        raise KifumillError(NO_POSITION)
    return Position(sfen)
