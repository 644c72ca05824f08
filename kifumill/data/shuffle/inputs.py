"""The files that a shuffle reads: what they hold, and their records in blocks."""

import logging
import math
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.data.shuffle.kernels import MOST_RECORD_BYTES, Entries, new_entries
from kifumill.data.stamps import Origin, shown
from kifumill_core.formats.packing.archives import Member, members
from kifumill_core.formats.teacher.files import teacher_members
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.teacher.table import POSITION_FORMATS
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress
from kifumill_core.system.text import open_input

BLOCK_RECORDS = 4096
FORMATS = {
    name: each for name, each in POSITION_FORMATS.items() if each.record_bytes <= MOST_RECORD_BYTES
}
_SAME_SCALE = 1e-3
"""As a share, so that 756 and 756.09 are one scale."""

log = logging.getLogger(__name__)


class Input(NamedTuple):
    """A file to be shuffled."""

    path: Path
    formats: frozenset[str]
    """The names of the formats that it holds. Only an archive can hold several."""
    records: int
    origin: Origin
    """From before it was counted."""

    def check_unchanged(self, records: int | None = None) -> None:
        """Refuse a file that has changed since it was counted, or that gave other `records`."""
        if Origin.of(self.path) != self.origin or records not in (None, self.records):
            raise KifumillError(
                f"{shown(self.path)} changed during the shuffle: run the command again"
            )


class Block(NamedTuple):
    """Records from one file. The next block overwrites both arrays."""

    records: Records
    entries: Entries
    """Its first rows hold the same records, with room for their keys."""
    format: PositionFormat
    label: str
    first: int
    """The number of its first record in that file, from 0."""


def count_records(paths: Sequence[Path], on_progress: OnProgress) -> list[Input]:
    """Warns of whatever will not be read. A compressed file is unpacked once to be counted."""
    inputs = []
    for done, path in enumerate(paths):
        open_input(path).close()  # for its message, if the file cannot be read
        formats, records, origin = set(), 0, Origin.of(path)
        for found in teacher_members(path, FORMATS):
            whole, rest = divmod(found.size(), found.format.record_bytes)
            if rest:
                message = "%s is truncated: its last %d bytes are no whole record, and are left out"
                log.warning(message, found.member.label, rest)
            formats.add(found.format.name)
            records += whole
        inputs.append(Input(path, frozenset(formats), records, origin))
        on_progress(done + 1, len(paths))
    return inputs


def read_blocks(inputs: Sequence[Input], skip: int = 0) -> Iterator[Block]:
    """Every record in order, after the first `skip`. A file must hold what it was counted to."""
    entries = new_entries(BLOCK_RECORDS)
    for file in inputs:
        if skip >= file.records:
            skip -= file.records
            continue
        seen = 0
        for member in members(file.path):
            if known := FORMATS.get(member.extension):
                seen += yield from _member_blocks(member, known, entries, max(0, skip - seen))
        file.check_unchanged(seen)
        skip = 0


def _member_blocks(
    member: Member, known: PositionFormat, entries: Entries, skip: int
) -> Generator[Block, None, int]:
    """Returns the member's number of records, skipped ones included."""
    size, first = known.record_bytes, 0
    if member.stream.seekable():
        first = member.stream.seek(min(skip * size, member.stream.seek(0, 2))) // size
    raw = np.empty(BLOCK_RECORDS, f"V{size}")
    slots = entries.bytes[:, :size].view(raw.dtype)[:, 0]
    while True:
        wanted = min(BLOCK_RECORDS, skip - first) if first < skip else BLOCK_RECORDS
        if not (count := member.stream.readinto(raw[:wanted].view(np.uint8).data) // size):
            return first
        if first >= skip:
            slots[:count] = raw[:count]
            yield Block(raw[:count].view(known.layout), entries, known, member.label, first)
        first += count


def common_scale(files: Sequence[Path], out: Path, custom: float) -> float | None:
    """The score scale that the marks of all the files give, or None. Refuses marks that differ."""
    marked = {path: scale for path in files if (scale := marked_scale(path))}
    if not marked:
        return None
    first, scale = next(iter(marked.items()))
    for path, other in marked.items():
        if not math.isclose(other, scale, rel_tol=_SAME_SCALE):
            raise KifumillError(
                f"{shown(first)} has scores at a scale of {scale:g}, and {shown(path)} at "
                f"{other:g}: relabel them with one --score-scale, or shuffle them apart"
            )
    if not (unmarked := set(files) - marked.keys()):
        return scale
    if not math.isclose(scale, custom, rel_tol=_SAME_SCALE):
        log.warning(
            "%s has scores at a scale of %g, but the scale of %s is not known, so %s is marked "
            "with none: give --score-scale when you read it",
            *(shown(first), scale, shown(min(unmarked)), shown(out)),
        )
    return None
