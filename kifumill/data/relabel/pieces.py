"""One device's work: claim a piece, label it chunk by chunk, and save how far it has come."""

import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BufferedReader
from typing import BinaryIO, NamedTuple

import numpy as np

from generator.labelling.blocks import Block, Labels, without_history
from generator.labelling.by_engine import EnginePool
from generator.labelling.labeller import Labeller
from kifumill.data.relabel.chunks import Chunk, read_chunks
from kifumill.data.relabel.outputs import Counts, Piece
from kifumill.data.relabel.provenance import check_unchanged, finished_mark
from kifumill.data.relabel.rewriting import Rewritten, rewriting_block
from kifumill.data.stamps import checksum_of
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.files import MemberFinder
from kifumill_core.formats.teacher.screening import CAUSES
from kifumill_core.shogi.board import BOARD
from kifumill_core.system.files import try_lock
from kifumill_core.system.versioned_json import write_stored

SAVE_SECONDS = 3.0
NAMED_FAULTS = 20
"""In each piece. Later bad records are only counted, and so are later positions without a score."""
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
    pieces: Sequence[Piece], labeller: Labeller | EnginePool, report: Callable[[Report], None]
) -> None:
    """Relabel each piece that is not done and that no other process is at."""
    claimed, finder = set[_PieceWriter](), MemberFinder()

    def blocks() -> Iterator[Block]:
        for index, piece in enumerate(pieces):
            if lock := _claim(piece):
                claimed.add(writer := _PieceWriter(piece, index, lock, report))
                yield from writer.blocks(finder, labeller.block_size)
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
        self._recipe, self._progress = piece.output.recipe, piece.progress()
        self._file = os.fdopen(os.open(piece.data, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
        self._file.seek(piece.data_start + self._progress.written)
        if self._progress.source_checksum is None:  # on a thread, so that the device does not wait
            reader = ThreadPoolExecutor(1, "checksum")
            self._reading = reader.submit(checksum_of, piece.output.origin, piece.start, piece.size)
            reader.shutdown(wait=False)
        if not self._progress.written:
            self._progress.output_checksum = 0
        self._saved = self._reported = time.monotonic()
        self._reported_positions = self._progress.counts.positions

    def blocks(self, finder: MemberFinder, size: int) -> Iterator[Block]:
        piece, read, policy = self._piece, self._progress.read, self._recipe.writes_policy
        member = finder.open(piece.output.source, piece.output.member)
        _skip(stream := member.stream, piece.start + read)
        most = piece.size - read if piece.output.piece_bytes else None
        for chunk in read_chunks(piece.output.source_format, stream, most, size, policy):
            if isinstance(chunk, Remainder):
                yield _when_reached(partial(self._note_remainder, chunk))
                continue
            read += chunk.data.nbytes
            on_disk = read if stream.seekable() else member.bytes_done()
            yield rewriting_block(chunk, piece.output, partial(self._write, chunk, on_disk))
        yield _when_reached(self._finish)

    def _write(self, chunk: Chunk, bytes_done: int, rewritten: Rewritten) -> None:
        progress, data = self._progress, rewritten.data
        self._file.write(data)
        if progress.output_checksum is not None:
            progress.output_checksum = zlib.crc32(data, progress.output_checksum)
        for index in np.flatnonzero(chunk.verdicts).tolist():
            self._note_fault(index, CAUSES[chunk.verdicts[index]])
        for root in rewritten.unscored[: max(0, NAMED_FAULTS - progress.counts.unscored)].tolist():
            place = self._place(int(chunk.record_indices[root]))
            log.warning("%s: the engine gave no score, so the old one stays", place)
        progress.counts = Counts.sum([progress.counts, rewritten.counts])
        progress.read += chunk.data.nbytes
        progress.records += len(chunk.verdicts)
        progress.written += data.nbytes
        if time.monotonic() >= self._saved + SAVE_SECONDS:
            self._save()
        if time.monotonic() >= self._reported + _REPORT_SECONDS:
            self._tell(bytes_done)

    def _place(self, index: int) -> str:
        """For messages. `index` counts from the first record that is not yet written."""
        output = self._piece.output
        before = self._piece.start // (output.source_format.record_bytes or 1)
        return f"{output.label}, record {before + self._progress.records + index + 1}"

    def _note_fault(self, index: int, cause: str) -> None:
        self._progress.counts.bad_records += 1
        if (count := self._progress.counts.bad_records) <= NAMED_FAULTS:
            more = ". More bad records near it will only be counted" * (count == NAMED_FAULTS)
            log.warning("%s: %s%s", self._place(index), cause, more)

    def _note_remainder(self, remainder: Remainder) -> None:
        if remainder.truncated:
            self._note_fault(0, "the file is truncated inside this record, which is left out")
        else:
            self._note_fault(
                0, f"the file is damaged: its last {remainder.size:,} bytes are left out"
            )
            self._progress.counts.unread_bytes += remainder.size

    def _save(self) -> None:
        self._progress.origin = self._piece.output.origin
        if self._progress.source_checksum is None:
            self._progress.source_checksum = self._reading.result()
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
        if self._recipe.joins_pieces or not self._piece.output.piece_bytes:
            self._file.truncate()  # an earlier attempt may have written more
        self._progress.done = True
        self._save()
        self.close()
        self._tell(self._piece.size)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _skip(stream: BufferedReader, size: int) -> None:
    if stream.seekable():
        stream.seek(size)
        return
    while size and (data := stream.read(min(size, 1 << 20))):
        size -= len(data)
