"""Dealing records into files that each fit in memory, by a 63-bit key. A bucket is a range of keys.

A record travels as an *entry* of six words: up to 40 bytes, then its key. If it has visit counts,
those go to a second file of its bucket, in the same order.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from kifumill.data.positions import work_folder
from kifumill.data.positions.blocks import BLOCK_POSITIONS, Block, Place
from kifumill.data.positions.identity import PositionSet
from kifumill.data.positions.request import Request
from kifumill.data.positions.sources import Source
from kifumill.data.positions.work_folder import Save
from kifumill_core.formats.teacher.huffman import Bytes, Words
from kifumill_core.formats.teacher.plies import ONE_MOVE_GAMES, Flags, Visits, places_within
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.jit import kernel
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import Need, require_memory

ENTRY_WORDS = 6
ENTRY_BYTES = 8 * ENTRY_WORDS
KEY = 5
MOST_RECORD_BYTES = 8 * KEY
VISIT_BYTES = 4
ORDERING_BYTES = ENTRY_BYTES + 8
"""Of memory for each entry of a bucket that is being sorted, or searched for repeats."""
_BUCKET_FILL = 0.9  # of the memory, on average: the rest is for chance
_LEAST_WRITE = 4096  # bytes at a time to one bucket
_MOST_BUFFERED = 1 << 14  # entries for one bucket: larger writes are no faster


class Dealing(msgspec.Struct, kw_only=True):
    """How far a job has come with one set of buckets. It is part of the job's saved state."""

    bucket_entries: list[int]
    bucket_visits: list[int] = []
    """By bucket: its rows of visits. Empty if the records have none."""
    place: Place = Place()
    records_read: int = 0
    """The positions of all the blocks before `place`, kept or not."""
    buckets_done: int = 0


class Hand(NamedTuple):
    """What a block gives to the buckets."""

    entries: Words
    """(n, 6)."""
    kept: Flags
    """(n,): which of them are dealt."""
    visits: Visits | None = None
    """Those of the kept entries."""


def new_entries(records: Records | Bytes, keys: Words) -> Words:
    """(n, 6), from n records or n rows of bytes."""
    entries, size = np.zeros((len(keys), ENTRY_WORDS), np.int64), records[:1].nbytes
    if size:
        whole = records.view(f"V{size}").reshape(-1)
        entries.view(np.uint8)[:, :size].view(whole.dtype)[:, 0] = whole
    entries[:, KEY] = keys
    return entries


def records_in(entries: Words, known: PositionFormat) -> Records:
    """A view of the entries' records."""
    return entries.view(np.uint8)[:, : known.record_bytes].view(known.layout)[:, 0]


def visits_at(visits: Visits, starts: Words, candidates: np.ndarray) -> Visits:
    """The rows of several positions, one position after another."""
    return visits.take(starts.repeat(candidates) + places_within(candidates), axis=0)


def count_buckets(request: Request, without: Sequence[Source], size: int, beside_set: bool) -> int:
    """How many it takes for work that would need `size` bytes of memory all at once.

    With `beside_set`, that work is done while the positions of `--without` are in memory. Refuses
    too little memory for the job, and more than the machine has.
    """

    def buckets(megabytes: int) -> int:
        memory = max(1, (megabytes << 20) - beside_set * table)
        return max(1, math.ceil(size / (_BUCKET_FILL * memory)))

    table, given = set_size(without), request.memory_mb
    enough = given
    while table + buckets(enough) * _LEAST_WRITE > enough << 20:
        enough += 1 + enough // 16
    if enough > given:
        what = "the positions of --without" if table > enough << 19 else "so large an input"
        raise KifumillError(f"--memory-mb {given} is too little for {what}: give {enough}")
    require_memory([Need(min(given << 20, table + size), "the positions", "--memory-mb")])
    return buckets(given)


def set_size(without: Sequence[Source]) -> int:
    """The bytes of memory that the positions of `--without` take."""
    return PositionSet.size_for(sum(source.positions for source in without))


class Buckets:
    """The files `NAME-0`, `NAME-1` and so on in a folder. It keeps `state` up to date."""

    def __init__(self, folder: Path, name: str, state: Dealing, save: Save) -> None:
        self._folder, self._name, self.state, self._save = folder, name, state, save

    def path(self, bucket: int) -> Path:
        return self._folder / f"{self._name}-{bucket}"

    def visits_path(self, bucket: int) -> Path:
        return self._folder / f"{self._name}-{bucket}-visits"

    def sizes(self) -> dict[Path, int]:
        """The files that are still needed, each with its size in bytes at the last save."""
        state, done = self.state, self.state.buckets_done
        entries, visits = (
            [*enumerate(counts)][done:] for counts in (state.bucket_entries, state.bucket_visits)
        )
        return {self.path(bucket): count * ENTRY_BYTES for bucket, count in entries} | {
            self.visits_path(bucket): count * VISIT_BYTES for bucket, count in visits
        }

    def fill(
        self,
        blocks: Iterator[Block],
        hand_of: Callable[[Block, int], Hand],
        memory: int,
        end: Place,
    ) -> None:
        """Deal all the blocks, after which reading is at `end`. `memory` is for buffers, in bytes.

        `hand_of` is given each block, and the number of its first position over all sources.
        """
        state, saved = self.state, time.monotonic()
        buffers = _Buffers(self, memory)
        for block in blocks:
            buffers.add(hand_of(block, state.records_read))
            state.place, state.records_read = block.end, state.records_read + len(block.sound)
            if time.monotonic() - saved >= work_folder.SAVE_SECONDS:
                buffers.flush_all()
                self._save(self.sizes())
                saved = time.monotonic()
        state.place = end
        buffers.flush_all()
        self._save(self.sizes())

    def chunks(self, bucket: int) -> Iterator[tuple[Words, Visits]]:
        """A bucket's entries in the order of the input, a few thousand at a time."""
        with ExitStack() as stack:
            file = stack.enter_context(self.path(bucket).open("rb"))
            has_visits, visits = bool(self.state.bucket_visits), np.zeros(0, np.uint16)
            side = stack.enter_context(self.visits_path(bucket).open("rb")) if has_visits else None
            while len(words := np.fromfile(file, np.int64, BLOCK_POSITIONS * ENTRY_WORDS)):
                entries = words.reshape(-1, ENTRY_WORDS)
                if side:
                    rows = records_in(entries, ONE_MOVE_GAMES)["candidates"].sum()
                    visits = np.fromfile(side, np.uint16, 2 * int(rows))
                yield entries, visits.reshape(-1, 2)

    def finish(self, written: Sequence[Path]) -> None:
        """Delete the next bucket, once what was made of it is safely in `written`."""
        bucket = self.state.buckets_done
        self.state.buckets_done += 1
        self._save(written)
        self.path(bucket).unlink()
        self.visits_path(bucket).unlink(missing_ok=True)

    def progress(self) -> tuple[int, int]:
        """The entries of the buckets that are done, and of all."""
        sizes = self.state.bucket_entries
        return sum(sizes[: self.state.buckets_done]), sum(sizes)


class _Buffers:
    """Gathers entries and visits by bucket, so that the files are written in long stretches."""

    def __init__(self, buckets: Buckets, memory: int) -> None:
        self._buckets, self._state = buckets, buckets.state
        count = len(self._state.bucket_entries)
        share = memory // count // (2 if self._state.bucket_visits else 1)
        room = max(1, min(_MOST_BUFFERED, share // ENTRY_BYTES))
        self._entries = np.empty((count, room, ENTRY_WORDS), np.int64)
        self._filled = np.zeros(count, np.int64)
        self._visits = [bytearray() for _ in self._state.bucket_visits]
        self._visit_room = room * ENTRY_BYTES

    def add(self, hand: Hand) -> None:
        owners = (hand.entries[:, KEY] >> 32) * len(self._filled) >> 31
        start = 0
        while start < len(owners):
            start, full = _deal(hand.entries, owners, hand.kept, start, self._entries, self._filled)
            if full >= 0:
                self._flush(full)
        if hand.visits is not None:
            candidates = records_in(hand.entries, ONE_MOVE_GAMES)["candidates"][hand.kept]
            self._add_visits(hand.visits, candidates, owners[hand.kept])

    def _add_visits(self, visits: Visits, candidates: np.ndarray, owners: Words) -> None:
        order, starts = owners.argsort(kind="stable"), candidates.cumsum(dtype=int) - candidates
        rows = visits_at(visits, starts[order], candidates[order])
        sizes = np.bincount(owners, candidates, len(self._filled)).astype(np.int64)
        ends = sizes.cumsum()
        for bucket in np.flatnonzero(sizes).tolist():
            self._visits[bucket] += rows[ends[bucket] - sizes[bucket] : ends[bucket]].tobytes()
            if len(self._visits[bucket]) >= self._visit_room:
                self._flush_visits(bucket)

    def flush_all(self) -> None:
        for bucket in np.flatnonzero(self._filled).tolist():
            self._flush(bucket)
        for bucket in range(len(self._visits)):
            self._flush_visits(bucket)

    def _flush(self, bucket: int) -> None:
        with self._buckets.path(bucket).open("ab") as file:
            file.write(self._entries[bucket, : self._filled[bucket]].data)
        self._state.bucket_entries[bucket] += int(self._filled[bucket])
        self._filled[bucket] = 0

    def _flush_visits(self, bucket: int) -> None:
        with self._buckets.visits_path(bucket).open("ab") as file:
            file.write(self._visits[bucket])
        self._state.bucket_visits[bucket] += len(self._visits[bucket]) // VISIT_BYTES
        self._visits[bucket].clear()


@kernel
def _deal(
    entries: Words, owners: Words, kept: Flags, start: int, buffers: Words, filled: Words
) -> tuple[int, int]:
    """Copy the kept entries from `start` on to their `owners`' `buffers`, (buckets, room, 6).

    Gives the entry to go on from, and the bucket whose buffer is full, or -1 at the end.
    """
    for index in range(start, len(kept)):
        if kept[index]:
            bucket = owners[index]
            place = filled[bucket]
            for word in range(ENTRY_WORDS):
                buffers[bucket, place, word] = entries[index, word]
            filled[bucket] = place + 1
            if place + 1 == buffers.shape[1]:
                return index + 1, bucket
    return len(kept), -1
