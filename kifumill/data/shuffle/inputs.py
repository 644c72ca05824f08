"""The files that a shuffle reads: what they hold, and their records in blocks."""

import logging
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.data.shuffle.kernels import Entries, new_entries
from kifumill.data.stamps import Origin, shown
from kifumill_core.formats.packing.archives import Member, members
from kifumill_core.formats.teacher.huffman import HCP, PACKED_SFEN, POSITION_BYTES, Codec
from kifumill_core.formats.teacher.positions import HCPE, PSV
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress
from kifumill_core.system.text import open_input

BLOCK_RECORDS = 4096

log = logging.getLogger(__name__)


class Format(NamedTuple):
    """A format of fixed-size records, with one position in each."""

    name: str
    record_bytes: int
    codec: Codec


_PSV = Format("PSV", PSV.itemsize, PACKED_SFEN)
FORMATS = {
    ".psv": _PSV,
    ".bin": _PSV,
    ".hcpe": Format("hcpe", HCPE.itemsize, HCP),
    ".hcp": Format("HCP", POSITION_BYTES, HCP),
}


class Input(NamedTuple):
    """A file to be shuffled."""

    path: Path
    formats: frozenset[str]
    """The names of the formats that it holds. Only an archive can hold several."""
    records: int
    origin: Origin
    """From before it was counted."""

    def check_unchanged(self) -> None:
        """Refuse a file that has been written to, or replaced, since it was counted."""
        if Origin.of(self.path) != self.origin:
            raise self.changed()

    def changed(self) -> KifumillError:
        return KifumillError(
            f"{shown(self.path)} changed during the shuffle: run the command again"
        )


class Block(NamedTuple):
    """Records from one file. The next block overwrites `entries`."""

    entries: Entries
    records: int
    format: Format
    label: str
    first: int
    """The number of its first record in that file, from 0."""


def count_records(paths: Sequence[Path], on_progress: OnProgress) -> list[Input]:
    """Warns of whatever will not be read. A compressed file is unpacked once to be counted."""
    inputs = []
    for done, path in enumerate(paths):
        open_input(path).close()  # for its message, if the file cannot be read
        formats, records, origin = set(), 0, Origin.of(path)
        for member in members(path):
            if (known := FORMATS.get(member.extension)) is None:
                if member.label != str(path):
                    log.warning("%s is passed over: it is not PSV, hcpe or HCP", member.label)
                continue
            whole, rest = divmod(_size(member), known.record_bytes)
            if rest:
                message = "%s is truncated: its last %d bytes are no whole record, and are left out"
                log.warning(message, member.label, rest)
            formats.add(known.name)
            records += whole
        if not formats:
            raise KifumillError(
                f"{path} is not a .psv, .bin, .hcpe or .hcp file: convert games to one of those "
                "with `kifumill import` and `kifumill export`"
            )
        inputs.append(Input(path, frozenset(formats), records, origin))
        on_progress(done + 1, len(paths))
    return inputs


def _size(member: Member) -> int:
    if member.stream.seekable():
        return member.stream.seek(0, 2)
    return sum(map(len, iter(lambda: member.stream.read(1 << 20), b"")))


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
        if seen != file.records:
            raise file.changed()
        file.check_unchanged()
        skip = 0


def _member_blocks(
    member: Member, known: Format, entries: Entries, skip: int
) -> Generator[Block, None, int]:
    """Returns the member's number of records, skipped ones included."""
    size, first = known.record_bytes, 0
    if member.stream.seekable():
        first = member.stream.seek(skip * size) // size
    raw = np.empty(BLOCK_RECORDS, f"V{size}")
    slots = entries.bytes[:, :size].view(raw.dtype)[:, 0]
    while True:
        wanted = min(BLOCK_RECORDS, skip - first) if first < skip else BLOCK_RECORDS
        if not (count := member.stream.readinto(raw[:wanted].view(np.uint8).data) // size):
            return first
        if first >= skip:
            slots[:count] = raw[:count]
            yield Block(entries, count, known, member.label, first)
        first += count
