"""A pass before a job's own, which marks records for what the other copies of their position are.

`convert --unique` must know whether a record is a repeat, and `shuffle --validation` whether all
copies are held out. The census deals each position with its number into buckets. Each bucket then
gives a file of the marked numbers, in rising order, and the job reads those as it goes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kifumill.data.positions.blocks import Block, Place, Reader, Reading
from kifumill.data.positions.buckets import (
    ENTRY_WORDS,
    ORDERING_BYTES,
    Buckets,
    Dealing,
    Hand,
    new_entries,
)
from kifumill.data.positions.distinct import Distinct
from kifumill.data.positions.filters import Sieve
from kifumill.data.positions.identity import position_keys
from kifumill.data.positions.sources import Source
from kifumill.data.positions.work_folder import Save
from kifumill_core.formats.teacher.huffman import POSITION_BYTES, Codec, Words
from kifumill_core.formats.teacher.plies import Flags
from kifumill_core.system.progress import OnProgress

CENSUS_BYTES = ORDERING_BYTES + 1
"""Of memory for each position of a bucket."""
_TAG = 4  # the word of an entry that holds twice its number, plus 1 if it is held out
_WINDOW = 1 << 22  # positions whose marks are in memory at a time

Chunks = Callable[[], Iterator[Words]]
HeldOut = Callable[[Block], Flags]


class Census(Dealing, kw_only=True):
    """How far a census has come."""

    bucket_marks: list[int] = []  # noqa: RUF012 (msgspec copies it)
    """How many records each finished bucket marked."""


class Marks:
    """Takes a census on from `state`, and then gives its marks."""

    def __init__(self, folder: Path, state: Census, save: Save) -> None:
        self._folder, self._state = folder, state
        self._buckets = Buckets(folder, "census", state, save)
        self._window, self._window_start = np.zeros(0, np.bool_), 0

    def sizes(self) -> dict[Path, int]:
        """The files that are still needed, each with its size in bytes at the last save."""
        marks = enumerate(self._state.bucket_marks)
        return self._buckets.sizes() | {self._path(bucket): 8 * count for bucket, count in marks}

    def deal(
        self,
        sources: Sequence[Source],
        reading: Reading,
        sieve: Sieve,
        memory: int,
        on_progress: OnProgress,
        held_out: HeldOut | None = None,
    ) -> None:
        """The first step. Only the positions that pass the sieve take part."""

        def hand_of(block: Block, first: int) -> Hand:
            positions = np.ascontiguousarray(block.positions[:, :POSITION_BYTES])
            entries = new_entries(positions, position_keys(block.identities, 0))
            numbers = np.arange(first, first + len(entries))
            entries[:, _TAG] = 2 * numbers + (held_out(block) if held_out else 0)
            return Hand(entries, sieve.sift(block, Counter()))

        if not self._state.buckets_done:
            reader = Reader(sources, reading._replace(is_quiet=True), Counter())
            blocks = reader.blocks(self._state.place, on_progress)
            self._buckets.fill(blocks, hand_of, memory, Place(len(sources)))

    def settle(
        self,
        rule: Callable[[Distinct, Chunks], Iterator[Words]],
        codec: Codec,
        memory: int,
        on_progress: OnProgress,
    ) -> None:
        """The second step. The `rule` gives the entries of a bucket that are to be marked."""
        state, buckets = self._state, self._buckets
        most = min(max(state.bucket_entries), memory // CENSUS_BYTES)
        room = np.empty((most, ENTRY_WORDS), np.int64)

        def chunks() -> Iterator[Words]:
            return (entries for entries, _ in buckets.chunks(state.buckets_done))

        while (bucket := state.buckets_done) < len(state.bucket_entries):
            with self._path(bucket).open("wb") as file:
                for marked in rule(Distinct(codec, room), chunks):
                    file.write((marked[:, _TAG] >> 1).tobytes())
                state.bucket_marks.append(file.tell() // 8)
            buckets.finish([self._path(bucket)])
            on_progress(*buckets.progress())

    def of(self, first: int, count: int) -> Flags:
        """Whether each of `count` positions is marked, from number `first` on. Numbers rise."""
        if first + count > self._window_start + len(self._window):
            self._window, self._window_start = np.zeros(max(count, _WINDOW), np.bool_), first
            for bucket in np.flatnonzero(self._state.bucket_marks).tolist():
                numbers = np.memmap(self._path(bucket), np.int64, "r")
                start, end = numbers.searchsorted([first, first + len(self._window)])
                self._window[numbers[start:end] - first] = True
        return self._window[first - self._window_start :][:count]

    def _path(self, bucket: int) -> Path:
        return self._folder / f"marks-{bucket}"


def repeats(distinct: Distinct, chunks: Chunks) -> Iterator[Words]:
    """A rule: every entry of a position but the first."""
    for chunk in chunks():
        yield chunk[~distinct.slots(chunk)[1]]


def wholly_held_out(distinct: Distinct, chunks: Chunks) -> Iterator[Words]:
    """A rule: the entries of the positions all of whose copies are held out."""
    for chunk in chunks():
        slots, _ = distinct.slots(chunk)
        distinct.entries[slots[chunk[:, _TAG] & 1 == 0], _TAG] = 0  # now it speaks for all copies
    for chunk in chunks():
        held_out = chunk[chunk[:, _TAG] & 1 == 1]
        slots, _ = distinct.slots(held_out)
        yield held_out[distinct.entries[slots, _TAG] & 1 == 1]
