"""Merging another run: its game batches are checked by the rules and copied byte for byte.

So every game keeps its id, worker, seed, settings and models, and a batch can be recognised when it
comes again by another way, as through a third run or a copy of the first.
"""

import hashlib
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from kifumill.data.imports.report import ImportReport
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.frames import Damage, Frame
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.log import read_ledger
from kifumill_core.store.reader import Cursor, Seal, seal_of
from kifumill_core.store.rescaling import is_from_a_file, read_scales
from kifumill_core.store.shards import list_shards, scan_shard, shard_path, shard_size
from kifumill_core.store.sources import Copy, SourceLog, source_id
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from kifumill_core.system.progress import OnProgress
from kifumill_core.system.versioned_json import NewerFormatError

_COMMIT_BYTES = 1 << 20
_BOOKMARK = ("shard", "offset", "games", "checksum")

log = logging.getLogger(__name__)


def shard_bytes(run: RunFolder) -> int:
    """The size of all the shards that a run has kept."""
    return sum(shard_size(run, number) or 0 for number in list_shards(run))


def merge_run(
    other: RunFolder, run: RunFolder, sources: SourceLog, report: ImportReport, show: OnProgress
) -> None:
    """Add to `run`, which `sources` writes, the games of `other` that it lacks, and count them.

    `other` is only read, and may be running. Progress is in bytes of its shards.
    """
    if (lock := try_lock(run.path / "merge.lock")) is None:
        raise KifumillError(f"another import is merging a run into {run.path}: wait for it")
    try:
        with lock, closing(_BatchSet(run)) as known:
            sources.refresh()
            _Merge(other, sources, known, report).run(show)
    except sqlite3.Error as error:
        raise KifumillError(
            f"cannot index the run's games ({error}): make room in TMPDIR"
        ) from None


class _BatchSet:
    """The digests of a run's game batches, in a temporary file so that memory stays flat."""

    def __init__(self, run: RunFolder) -> None:
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE batches (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        self._unread = _frames(run, Cursor())  # until a merge has something to look up

    def add(self, batch: bytes) -> bool:
        """False if the batch was there already."""
        for _, found in self._unread:
            if isinstance(found, Frame) and found.batch:
                self._insert(found.batch)
        return self._insert(batch)

    def close(self) -> None:
        self._index.close()

    def _insert(self, batch: bytes) -> bool:
        row = [hashlib.sha256(batch).digest()[:16]]
        return self._index.execute("INSERT OR IGNORE INTO batches VALUES (?)", row).rowcount == 1


class _Merge:
    def __init__(
        self, other: RunFolder, sources: SourceLog, known: _BatchSet, report: ImportReport
    ) -> None:
        self._other, self._sources, self._known = other, sources, known
        self._keys = [f"run {other.id} {field}" for field in _BOOKMARK]
        self._report, self._is_damaged = report, False
        self._batches: list[Copy] = []
        self._marks: dict[bytes, int] = {}

    def run(self, show: OnProgress) -> None:
        marks = read_ledger(self._other).marks  # first, so that their games are all read below
        (cursor, games), absent_before = self._bookmark(), self._report.absent_games
        total, done, waiting, whole = shard_bytes(self._other), 0, 0, True
        for shard, found in _frames(self._other, cursor):
            if isinstance(found, Damage):
                self._pass_over(shard, found, found.reason)
            elif found.batch:
                absent = found.header.total_games - found.header.games - games
                self._report.absent_games += max(absent, 0)
                whole &= absent <= 0 or not games  # the oldest may have gone by retention
                games = found.header.total_games
                self._take(shard, found)
                # The bookmark stays before a gap, whose games may yet be restored.
                if whole and not self._is_damaged:
                    place = shard, found.end, games, seal_of(found).checksum
                    self._marks = dict(zip(map(source_id, self._keys), place, strict=True))
            done, waiting = done + found.end - found.start, waiting + found.end - found.start
            show(done, total)
            if waiting >= _COMMIT_BYTES:
                self._commit()
                waiting = 0
        if self._report.absent_games == absent_before and not self._is_damaged:
            self._marks |= {file: mark for file, mark in marks.items() if mark == WHOLE_SOURCE}
        self._commit()
        self._report.damaged += [self._other.path] * self._is_damaged

    def _bookmark(self) -> tuple[Cursor, int]:
        """Where the last merge of this run ended, if that still holds, and the games before it."""
        shard, offset, games, checksum = map(self._sources.mark, self._keys)
        cursor, _ = resume(self._other, Cursor(shard, offset), Seal(games, checksum))
        return cursor, games if cursor == Cursor(shard, offset) else 0

    def _take(self, shard: int, frame: Frame) -> None:
        if self._sources.has_whole(frame.header.source) or not self._known.add(frame.batch):
            self._report.known_games += frame.header.games
            return
        try:
            for game in decode_game_batch(frame.batch):
                check_game(game)
        except NewerFormatError:
            raise
        except KifumillError as error:
            self._pass_over(shard, frame, str(error))
        else:
            self._batches.append(self._copy(frame))

    def _copy(self, frame: Frame) -> Copy:
        """A file's games bring their source along, and its scale if the other run mended that."""
        if not is_from_a_file(header := frame.header):
            return Copy(frame.batch)
        scale = read_scales(self._other.shards).files.get(header.source.hex())
        if scale and not self._sources.scale_of(header.source):
            self._sources.set_scale(header.source, scale)
        return Copy(frame.batch, header.source, header.sequence)

    def _pass_over(self, shard: int, found: Frame | Damage, reason: str) -> None:
        self._is_damaged = True
        self._report.unread_bytes += found.end - found.start
        path = shard_path(self._other, shard)
        log.error("%s, offset %d: %s; run `kifumill verify` there", path, found.start, reason)

    def _commit(self) -> None:
        self._sources.save_scales()  # first, so that no reader sees the games without them
        added = self._sources.add_batches(self._batches, self._marks)
        self._report.games += added.games
        self._report.positions += added.positions
        self._batches = []


def _frames(run: RunFolder, cursor: Cursor) -> Iterator[tuple[int, Frame | Damage]]:
    """With their shards' numbers. A write that is under way is no damage."""
    numbers = [number for number in list_shards(run) if number >= cursor.shard]
    for number in numbers:
        start = cursor.offset if number == cursor.shard else 0
        for found in scan_shard(shard_path(run, number), start):
            if not (isinstance(found, Damage) and found.cut_short and number == numbers[-1]):
                yield number, found
