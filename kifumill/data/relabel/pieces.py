"""One device's work: claim a piece, label it chunk by chunk, and save how far it has come."""

import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from io import BufferedReader
from typing import BinaryIO, NamedTuple

import numpy as np

from generator.labelling.blocks import Block, Labels, without_history
from generator.labelling.labeller import Labeller
from kifumill.data.relabel.chunks import FORMATS, Chunk, Remainder, without_handicaps
from kifumill.data.relabel.decoding import MOVE_WORDS, VISIT_WORDS, Words, write_games
from kifumill.data.relabel.outputs import Piece, PieceProgress
from kifumill.data.relabel.provenance import check_unchanged, finished_mark
from kifumill.data.relabel.recipe import is_mate
from kifumill.data.stamps import checksum
from kifumill_core.formats.packing.archives import members
from kifumill_core.shogi.board import BOARD
from kifumill_core.system.files import try_lock
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import write_stored

SAVE_SECONDS = 3.0
NAMED_FAULTS = 20
"""In each piece. Later bad records are only counted."""
_REPORT_SECONDS = 0.2
_NO_ROOTS = without_history(np.zeros(0, BOARD))

log = logging.getLogger(__name__)


class Report(NamedTuple):
    """News of the piece with this index in the list that a device was given."""

    piece: int
    bytes_done: int
    """Of the piece's input on disk."""
    new_positions: int
    """Since the last report."""
    done: bool


def relabel_pieces(
    pieces: Sequence[Piece], labeller: Labeller, report: Callable[[Report], None]
) -> None:
    """Relabel each piece that is not done and that no other process is at."""
    claimed: set[_PieceWriter] = set()

    def blocks() -> Iterator[Block]:
        for index, piece in enumerate(pieces):
            if lock := _claim(piece):
                claimed.add(writer := _PieceWriter(piece, index, lock, report))
                yield from writer.blocks(labeller.block_size)
                yield _when_reached(partial(claimed.remove, writer))

    try:
        labeller.label(blocks())
    finally:
        for writer in claimed:
            writer.close()


def _claim(piece: Piece) -> BinaryIO | None:
    try:
        lock = try_lock(piece.file(".lock"))
    except FileNotFoundError:  # its output has been finished meanwhile
        return None
    if lock and (piece.progress().done or finished_mark(piece.output)):
        lock.close()
        return None
    return lock


def _when_reached(action: Callable[[], object]) -> Block:
    """A block with nothing to label, whose turn comes when all before it have been written."""

    def act(_: Labels) -> None:
        action()

    return Block(_NO_ROOTS, np.zeros(0, np.int64), False, act)


class _PieceWriter:
    """`blocks` reads ahead, on one thread at a time. The rest is called later, and in order."""

    def __init__(
        self, piece: Piece, index: int, lock: BinaryIO, report: Callable[[Report], None]
    ) -> None:
        self._piece, self._index, self._lock, self._report = piece, index, lock, report
        self._recipe, self._name = piece.output.recipe, as_text(str(piece.output.source))
        self._format, self._progress = FORMATS[piece.output.extension], piece.progress()
        self._writes_psv = FORMATS[piece.output.path.suffix.lower()] is FORMATS[".psv"]
        self._file = os.fdopen(os.open(piece.data, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
        self._file.seek(piece.data_start + self._progress.written)
        self._source_checksum = _source_checksum(piece, self._progress)
        if not self._progress.written:
            self._progress.output_checksum = 0
        self._saved = self._reported = time.monotonic()
        self._reported_positions = self._progress.counts.positions

    def blocks(self, size: int) -> Iterator[Block]:
        piece, read, policy = self._piece, self._progress.read, self._recipe.writes_policy
        for member in members(piece.output.source):
            stream = member.stream
            _skip(stream, piece.start + read)
            most = piece.size - read if piece.output.piece_bytes else None
            for chunk in self._format.read(stream, most, size, policy):
                if isinstance(chunk, Remainder):
                    yield _when_reached(partial(self._note_remainder, chunk))
                    continue
                if policy:
                    chunk = without_handicaps(chunk)
                read += chunk.words.nbytes
                on_disk = read if stream.seekable() else member.bytes_done()
                mates = is_mate(chunk.words.view(np.int16)[chunk.score_places])
                asked = np.flatnonzero(~mates | policy)
                yield Block(chunk.roots, asked, policy, partial(self._write, chunk, on_disk))
        yield _when_reached(self._finish)

    def _write(self, chunk: Chunk, bytes_done: int, labels: Labels) -> None:
        progress, scores = self._progress, chunk.words.view(np.int16)
        old = scores[chunk.score_places]
        new = self._recipe.new_scores(old, labels.values, self._writes_psv)
        if self._recipe.writes_policy:
            words = self._games(chunk, new.view(np.uint16), labels)
        else:
            words, scores[chunk.score_places] = chunk.words, new
        self._file.write(words.data)
        if progress.output_checksum is not None:
            progress.output_checksum = zlib.crc32(words.data, progress.output_checksum)
        for index, cause in chunk.faults:
            self._note_fault(index, cause)
        progress.counts.positions += len(old)
        progress.counts.mates_kept += int(np.count_nonzero(is_mate(old)))
        progress.counts.handicaps += chunk.handicaps
        progress.read += chunk.words.nbytes
        progress.records += chunk.records
        progress.written += words.nbytes
        if time.monotonic() >= self._saved + SAVE_SECONDS:
            self._save()
        if time.monotonic() >= self._reported + _REPORT_SECONDS:
            self._tell(bytes_done)

    def _games(self, chunk: Chunk, scores: Words, labels: Labels) -> Words:
        room = chunk.headers.size + MOVE_WORDS * len(scores) + VISIT_WORDS * labels.counts.sum()
        words, counts = np.empty(room, np.uint16), self._progress.counts
        tail = self._recipe.policy_tail or 0.0
        length, supplied, left_out = write_games(
            chunk.headers, chunk.moves, scores, labels, tail, words
        )
        counts.moves_supplied += supplied
        counts.without_moves += left_out
        counts.positions -= left_out
        return words[:length]

    def _note_fault(self, index: int, cause: str) -> None:
        """`index` counts from the first record that is not yet written."""
        before = self._piece.start // (self._format.record_bytes or 1) + self._progress.records
        self._progress.counts.bad_records += 1
        if (count := self._progress.counts.bad_records) <= NAMED_FAULTS:
            more = ". More bad records near it will only be counted" * (count == NAMED_FAULTS)
            log.warning("%s, record %d: %s%s", self._name, before + index + 1, cause, more)

    def _note_remainder(self, remainder: Remainder) -> None:
        if remainder.truncated:
            self._note_fault(0, "the file is truncated inside this record, which is left out")
        else:
            self._note_fault(
                0, f"this is not hcpe3, so the last {remainder.size:,} bytes are left out"
            )
            self._progress.counts.unread_bytes += remainder.size

    def _save(self) -> None:
        self._progress.origin = self._piece.output.origin
        self._progress.source_checksum = self._source_checksum.result()
        check_unchanged(self._piece.output)
        self._file.flush()
        os.fsync(self._file.fileno())
        write_stored(self._piece.file(".json"), self._progress)
        self._saved = time.monotonic()

    def _tell(self, bytes_done: int) -> None:
        positions = self._progress.counts.positions
        news = positions - self._reported_positions
        self._report(Report(self._index, bytes_done, news, self._progress.done))
        self._reported, self._reported_positions = time.monotonic(), positions

    def _finish(self) -> None:
        if self._recipe.writes_policy or not self._piece.output.piece_bytes:
            self._file.truncate()  # an earlier attempt may have written more
        self._progress.done = True
        self._save()
        self.close()
        self._tell(self._piece.size)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _source_checksum(piece: Piece, progress: PieceProgress) -> Future[int]:
    """A thread of its own reads the piece's input, so that the device does not wait for that."""
    if progress.source_checksum is not None:
        known = Future[int]()
        known.set_result(progress.source_checksum)
        return known
    reader = ThreadPoolExecutor(1, "checksum")
    future = reader.submit(checksum, piece.output.source, piece.start, piece.size)
    reader.shutdown(wait=False)
    return future


def _skip(stream: BufferedReader, size: int) -> None:
    if stream.seekable():
        stream.seek(size)
        return
    while size and (data := stream.read(min(size, 1 << 20))):
        size -= len(data)
