"""The two passes of a shuffle: deal every record into a bucket file, then order each bucket."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from kifumill.data.shuffle import kernels
from kifumill.data.shuffle.identity import Words, steps_of
from kifumill.data.shuffle.inputs import BLOCK_RECORDS, Block, Input, read_blocks
from kifumill.data.shuffle.kernels import DAMAGED, DUPLICATE, ENTRY_BYTES, KEPT, Entries, Filters
from kifumill.data.shuffle.state import State, WorkFolder
from kifumill_core.formats.teacher.huffman import Bytes, new_hands
from kifumill_core.formats.teacher.records import FEW, PositionFormat
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress

SAVE_SECONDS = 30.0
ORDERING_BYTES = ENTRY_BYTES + 8
"""Of memory for each record of the bucket that is being ordered."""
_MOST_BUFFERED = 1 << 14  # entries for one bucket: larger writes are no faster
_DAMAGE_NAMED = 10

log = logging.getLogger(__name__)


class Passes:
    """Takes a shuffle on from `state`, which it keeps up to date and saves now and then."""

    def __init__(
        self, folder: WorkFolder, state: State, known: PositionFormat, filters: Filters, memory: int
    ) -> None:
        self._folder, self._state, self._format = folder, state, known
        self._filters, self._memory, self._steps = filters, memory, steps_of(known.codec)

    def deal(self, inputs: Sequence[Input], excluded: Words, on_progress: OnProgress) -> None:
        """The first pass. `excluded` is a hash set of positions to leave out."""
        state, buckets = self._state, len(self._state.bucket_entries)
        room = min(_MOST_BUFFERED, (self._memory - excluded.nbytes) // (buckets * ENTRY_BYTES))
        buffers = np.empty((buckets, max(1, room), kernels.ENTRY_WORDS), np.int64)
        filled, hands = np.zeros(buckets, np.int64), new_hands()
        total, saved = sum(file.records for file in inputs), time.monotonic()

        def flush(bucket: int) -> None:
            with self._folder.bucket(bucket).open("ab") as file:
                file.write(buffers[bucket, : filled[bucket]].data)
            state.bucket_entries[bucket] += int(filled[bucket])
            filled[bucket] = 0

        def save() -> None:
            for bucket in np.flatnonzero(filled).tolist():
                flush(bucket)
            self._folder.save(state, map(self._folder.bucket, range(state.buckets_done, buckets)))

        for block in read_blocks(inputs, state.records_read):
            fates = np.empty(len(block.records), np.uint8)
            moves = _moves(block) if self._filters.skip_captures else np.zeros(0, np.uint16)
            rules = self._format.codec, self._steps, self._filters, excluded
            kernels.judge(*rules, block.entries, state.records_read, fates, moves, hands)
            self._count(block, fates)
            start = 0
            while start < len(fates):
                start, full = kernels.deal(block.entries.words, fates, start, buffers, filled)
                if full >= 0:
                    flush(full)
            state.records_read += len(fates)
            if time.monotonic() - saved > SAVE_SECONDS:
                save()
                saved = time.monotonic()
            on_progress(state.records_read, total)
        save()

    def _count(self, block: Block, fates: Bytes) -> None:
        counts, before = np.bincount(fates, minlength=len(self._state.fates)), self._state.fates
        if counts[DAMAGED]:
            unnamed = max(0, _DAMAGE_NAMED - before[DAMAGED])
            for index in np.flatnonzero(fates == DAMAGED)[:unnamed].tolist():
                number = block.first + index + 1
                log.warning("%s: record %d is no position, and is left out", block.label, number)
        self._state.fates = (counts + before).tolist()

    def order(self, on_progress: OnProgress) -> None:
        """The second pass. Each bucket is deleted once its records are safely in the pieces."""
        state, folder = self._state, self._folder
        sizes = state.bucket_entries
        entries = kernels.new_entries(max(1, min(max(sizes), self._memory // ORDERING_BYTES)))
        for bucket in range(state.buckets_done, len(sizes)):
            with folder.bucket(bucket).open("rb") as file:
                entries, order = self._ordered(file, sizes[bucket], entries)
            written = self._write(entries, order)
            state.fates[KEPT] -= sizes[bucket] - len(order)
            state.fates[DUPLICATE] += sizes[bucket] - len(order)
            del order  # before the next one takes memory
            state.buckets_done += 1
            folder.save(state, written)
            folder.bucket(bucket).unlink()
            on_progress(sum(sizes[: bucket + 1]), sum(sizes))

    def _ordered(self, file: BinaryIO, left: int, entries: Entries) -> tuple[Entries, Words]:
        """A bucket's entries, and the indices of those to write, in order.

        With `--unique`, all copies of a common position fall in one bucket, which may then exceed
        memory. So a bucket is read in parts, and each part sheds its duplicates.
        """
        held = 0
        while True:
            count = min(left, len(entries.words) - held)
            file.readinto(entries.words[held : held + count].data)  # type: ignore[attr-defined]
            left, order = left - count, self._sort(entries, held + count)
            if not left:
                return entries, order
            held, old = len(order), entries.words
            if 20 * held > 19 * len(old):  # by a rare chance, the distinct ones do not fit either
                entries = kernels.new_entries(held + held // 4 + 1)
            order.sort()
            kernels.gather(old, order, entries.words)
            del order

    def _sort(self, entries: Entries, count: int) -> Words:
        order, mask = np.empty(count, np.int64), (1 << count.bit_length()) - 1
        kernels.rank(entries.words, order, mask)
        order.sort()
        return order[: kernels.settle(self._steps, entries, order, mask, self._filters.unique)]

    def _write(self, entries: Entries, order: Words) -> list[Path]:
        """Deal the records round the pieces, so that their sizes differ by one at most."""
        counts, block = self._state.piece_records, kernels.new_entries(BLOCK_RECORDS)
        size, done, written = self._format.record_bytes, sum(counts), []
        records = block.bytes[:, :size].view(f"V{size}")[:, 0]
        for offset in range(min(len(counts), len(order))):
            piece, share = (done + offset) % len(counts), order[offset :: len(counts)]
            written.append(self._folder.piece(piece))
            with written[-1].open("ab") as file:
                for start in range(0, len(share), BLOCK_RECORDS):
                    part = np.ascontiguousarray(share[start : start + BLOCK_RECORDS])
                    kernels.gather(entries.words, part, block.words)
                    file.write(records[: len(part)].copy().view(np.uint8).data)
            counts[piece] += len(share)
        return written


def _moves(block: Block) -> NDArray[np.uint16]:
    """As Apery codes. Refuses a file whose first moves are mostly illegal."""
    moves = block.format.moves(block.records)
    if block.first == 0:
        sample = block.records[moves != NO_MOVE]
        if len(sample) > min(FEW, len(moves) // 2) and not block.format.holds_moves(sample):
            raise KifumillError(
                f"{block.label} begins with mostly illegal moves, as a file with second scores in "
                "their place does: leave out --skip-captures"
            )
    return moves
