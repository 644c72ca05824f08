"""The two passes of a shuffle: deal every record into a bucket file, then order each bucket."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.data.positions.blocks import BLOCK_POSITIONS, Block, Place, Reader, Reading
from kifumill.data.positions.buckets import (
    ENTRY_WORDS,
    KEY,
    ORDERING_BYTES,
    VISIT_BYTES,
    Buckets,
    Hand,
    new_entries,
    records_in,
    visits_at,
)
from kifumill.data.positions.census import Marks
from kifumill.data.positions.distinct import Distinct
from kifumill.data.positions.filters import Sieve
from kifumill.data.positions.identity import position_keys
from kifumill.data.positions.losses import count_losses
from kifumill.data.positions.sources import Source
from kifumill.data.positions.work_folder import WorkFolder
from kifumill.data.shuffle import kernels
from kifumill.data.shuffle.averaging import AVERAGING_BYTES, SHARE_BYTES, Averages
from kifumill.data.shuffle.options import Shuffle
from kifumill.data.shuffle.state import State
from kifumill_core.formats.teacher.huffman import Bytes, Words
from kifumill_core.formats.teacher.plies import Visits, to_hcpe3, to_records
from kifumill_core.system.progress import OnProgress

_FOR_VALIDATION = 1
"""With `--validation`, a key's lowest bit says that its record goes to that file."""


def ordering_bytes(job: Shuffle, records: int, visits: int) -> int:
    """The memory that the second pass needs for a bucket of this size."""
    size = records * (ORDERING_BYTES + AVERAGING_BYTES * job.average + bool(job.validation) * 9)
    if job.target.has_visits:
        return size + 16 * records + visits * (2 * VISIT_BYTES + SHARE_BYTES * job.average)
    return size + records * SHARE_BYTES * job.average


class _Loaded(NamedTuple):
    """The n records of a bucket that are to be written."""

    entries: Words
    """(n, 6)."""
    visits: Visits
    starts: Words
    """(n,): the first row of each one's visits. Empty if the output has no visits."""


class Passes:
    """Takes a shuffle on from `state`, which it keeps up to date and saves now and then."""

    def __init__(self, job: Shuffle, folder: WorkFolder, state: State, reading: Reading) -> None:
        self._job, self._folder, self._state, self._reading = job, folder, state, reading
        self.counts = state.counts = Counter(state.counts)
        self.buckets = Buckets(folder.path, "bucket", state, partial(folder.save, state))
        save = partial(folder.save, state)
        self.marks = Marks(folder.path, state.census, save) if state.census else None

    def deal(
        self, sources: Sequence[Source], sieve: Sieve, memory: int, on_progress: OnProgress
    ) -> None:
        """The first pass, with `memory` bytes for buffers."""
        blocks = Reader(sources, self._reading, self.counts).blocks(self._state.place, on_progress)
        self.buckets.fill(blocks, partial(self._hand, sieve), memory, Place(len(sources)))

    def _hand(self, sieve: Sieve, block: Block, first: int) -> Hand:
        job, kept = self._job, sieve.sift(block, self.counts)
        if job.joins_copies:
            keys = position_keys(block.identities, self._state.seed)
        else:
            kernels.draw_keys(self._state.seed, first, keys := np.empty(len(kept), np.int64))
        if self.marks:
            keys = keys & ~_FOR_VALIDATION | self.marks.of(first, len(keys))
        if (records := block.records_as(job.record_format)) is not None:
            return Hand(new_entries(records, keys), kept)
        plies = block.plies.only(kept)
        apart = plies._replace(begins_game=np.ones_like(plies.begins_game))
        count_losses(block, apart, job.target, self.counts)
        entries = new_entries(to_records(job.record_format, plies), keys[kept])
        return Hand(entries, apart.begins_game, plies.visits if job.target.has_visits else None)

    def order(self, on_progress: OnProgress) -> None:
        """The second pass. Each bucket is deleted once its records are safely in the pieces."""
        job, state = self._job, self._state
        most = max(state.bucket_entries)
        if job.joins_copies:
            most = min(most, (job.memory_mb << 20) // ordering_bytes(job, 1, 1))
        room = np.empty((most, ENTRY_WORDS), np.int64)
        while (bucket := state.buckets_done) < len(state.bucket_entries):
            self.buckets.finish(self._empty_bucket(bucket, room))
            on_progress(*self.buckets.progress())

    def _empty_bucket(self, bucket: int, room: Words) -> list[Path]:
        """Gives the pieces that have grown."""
        job = self._job
        loaded = (self._load_distinct if job.joins_copies else self._load_all)(bucket, room)
        entries, pieces = loaded.entries, len(job.pieces())
        repeats = self._state.bucket_entries[bucket] - len(entries)
        self.counts["merged" if job.average else "duplicates"] += repeats
        order, mask = np.empty(len(entries), np.int64), (1 << len(entries).bit_length()) - 1
        kernels.rank(entries, order, mask)
        order.sort()
        kernels.settle(entries, order, mask)
        written = []
        if job.validation:
            is_held_out = (entries[:, KEY] & _FOR_VALIDATION).astype(np.bool_)[order]
            written.append(self._append(pieces, loaded, order[is_held_out]))
            order = order[~is_held_out]
        # The records are dealt round the pieces, so that their counts differ by one at most.
        done = sum(self._state.piece_records[:pieces])
        for offset in range(min(pieces, len(order))):
            written.append(self._append((done + offset) % pieces, loaded, order[offset::pieces]))
        return written

    def _load_all(self, bucket: int, room: Words) -> _Loaded:
        entries, visits = room[: self._state.bucket_entries[bucket]], np.zeros(0, np.uint16)
        with self.buckets.path(bucket).open("rb") as file:
            file.readinto(entries.data)
        if self._job.target.has_visits:
            visits = np.fromfile(self.buckets.visits_path(bucket), np.uint16)
        return self._loaded(entries, visits.reshape(-1, 2))

    def _load_distinct(self, bucket: int, room: Words) -> _Loaded:
        job, known = self._job, self._job.record_format
        distinct, kept_visits = Distinct(known.codec, room), [np.zeros((0, 2), np.uint16)]
        averages = Averages(known, self._reading.scales.scale, len(room)) if job.average else None
        for chunk, visits in self.buckets.chunks(bucket):
            slots, is_first = distinct.slots(chunk)
            if job.target.has_visits:
                of_first = is_first.repeat(records_in(chunk, known)["candidates"])
                kept_visits.append(visits.compress(of_first, axis=0))
                visits = visits.compress(~of_first, axis=0)
            if averages:
                averages.add(chunk.compress(~is_first, axis=0), slots[~is_first], visits)
        loaded = self._loaded(distinct.entries, np.concatenate(kept_visits))
        return loaded._replace(visits=averages.merge(*loaded)) if averages else loaded

    def _loaded(self, entries: Words, visits: Visits) -> _Loaded:
        if not self._job.target.has_visits:
            return _Loaded(entries, visits, np.zeros(0, np.int64))
        candidates = records_in(entries, self._job.record_format)["candidates"]
        return _Loaded(entries, visits, candidates.cumsum(dtype=np.int64) - candidates)

    def _append(self, piece: int, loaded: _Loaded, order: Words) -> Path:
        with self._folder.piece(piece).open("ab") as file:
            for start in range(0, len(order), BLOCK_POSITIONS):
                part = np.ascontiguousarray(order[start : start + BLOCK_POSITIONS])
                file.write(self._encoded(loaded, part).data)
            self._state.piece_bytes[piece] = file.tell()
        self._state.piece_records[piece] += len(order)
        return self._folder.piece(piece)

    def _encoded(self, loaded: _Loaded, order: Words) -> Bytes:
        known, block = self._job.record_format, np.empty((len(order), ENTRY_WORDS), np.int64)
        kernels.gather(loaded.entries, order, block)
        records = records_in(block, known)
        if not self._job.target.has_visits:
            return records.view(f"V{known.record_bytes}").copy().view(np.uint8)
        visits = visits_at(loaded.visits, loaded.starts[order], records["candidates"])
        return to_hcpe3(records, visits)
