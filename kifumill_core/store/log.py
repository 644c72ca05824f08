"""Appending to a run's shards.

Any number of processes may append, each for one transaction at a time under the write lock. A
transaction begins by reading what others have added, so its ledger is never stale. One `ShardLog`
belongs to one thread at a time.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game_batch import read_header
from kifumill_core.run.folder import RunFolder
from kifumill_core.store import extent, shards
from kifumill_core.store.fates import Fates
from kifumill_core.store.frames import NO_SOURCE, Damage, Frame, FrameHeader, Kind, encode_frame
from kifumill_core.store.ledger import Ledger
from kifumill_core.system.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.system.versioned_json import DamagedFileError

log = logging.getLogger(__name__)


class ShardLog:
    """A writer's view of a run's log. Call `add` inside `transaction`.

    A writer that `defers_to_trainer` deletes no shard once the run has had a trainer.
    """

    def __init__(
        self, run: RunFolder, storage: StorageSettings, *, defers_to_trainer: bool = False
    ) -> None:
        self.ledger = Ledger()
        """Current inside a transaction, and as of its end afterwards."""
        self.is_live = False
        """Set by a collector, for as long as more may come at any moment."""
        self._run = run
        self._storage, self._defers_to_trainer = storage, defers_to_trainer
        self._shard: int | None = None  # None: the ledger must be read from disk
        self._offset = 0
        self._last: Frame | None = None  # of this shard, without its batch
        self._first_shard = 0
        self._end: extent.End | None = None
        self._frames: list[tuple[FrameHeader, bytes]] = []
        self._fates: dict[bytes, Fates] = {}
        self._trim_due = True

    @contextmanager
    def transaction(self, patience: float | None = None) -> Iterator[None]:
        """What is added inside is on disk at the end. After an error, none of it is.

        `patience` is that of `shards.write_lock`.
        """
        with shards.write_lock(self._run, patience):
            try:
                shard = self._catch_up()
                if self._offset >= self._storage.shard_mb * 2**20:
                    shard = self._begin_shard(shard + 1)
                yield
                if self._frames:
                    self._write(shard)
            except BaseException:
                self._shard = None
                raise
            finally:
                self._frames.clear()
            if self._trim_due and self._last:
                self._trim(shard)
            self._note_end(shard)

    @property
    def is_intact(self) -> bool:
        """Whether what we last read or wrote is still there. It takes no lock."""
        if self._shard is None:
            return True
        size = shards.shard_size(self._run, self._shard)
        if size is None or size < self._offset:
            return False
        if self._last is None:
            return True
        path = shards.shard_path(self._run, self._shard)
        return next(shards.scan_shard(path, self._last.start, batches=False), None) == self._last

    def forget(self) -> None:
        """Have the next transaction read the ledger from the disk."""
        self._shard = None

    def was_rejected(self, stream: bytes, sequence: int) -> bool:
        """Whether a settled game batch was rejected, and not stored. Only inside a transaction."""
        if stream not in self.ledger.rejections:
            return False
        assert self._shard is not None
        if stream not in self._fates:
            self._fates[stream] = Fates(self._run, stream, self._shard)
            for header, _ in self._frames:
                self._fates[stream].note(header)
        # A batch whose shard has been deleted counts as rejected: storing it repeats no kept game.
        return self._fates[stream].of(sequence) != Kind.DELIVERED

    def add(
        self, kind: Kind, batch: bytes = b"", source: bytes = NO_SOURCE, sequence: int = 0
    ) -> None:
        """Add a frame, which is written when the transaction ends. Call it only inside one."""
        games = positions = 0
        if batch:
            sizes = read_header(batch)
            games, positions = sizes.games, sizes.positions
        totals = self.ledger.games + games, self.ledger.positions + positions
        header = FrameHeader(kind, source, sequence, games, positions, *totals)
        self._frames.append((header, encode_frame(header, batch)))
        self._apply(header)

    def _apply(self, header: FrameHeader) -> None:
        self.ledger.apply(header)
        if fates := self._fates.get(header.source):
            fates.note(header)

    def _catch_up(self) -> int:
        end = self._end = extent.read_end(self._run)
        if self._shard is None or not self._is_newest(self._shard):
            remove_drafts(self._run.extent)
            self._fates.clear()
            self._shard = self._load_closed_shards()
            self._offset, self._last = 0, None
            self._trim_due = True  # another writer may have begun this shard, and deleted nothing
            self._first_shard = 0 if end else min(shards.list_shards(self._run), default=0)
        if end is None:
            return self._read_on()
        self._first_shard = max(self._first_shard, end.first_shard)
        if not extent.is_cut(self._run, end):
            return self._read_on()
        if shards.shard_path(self._run, self._shard).exists():
            self._read_on()
        return self._step_over(extent.cut_loss(self._run, end, self.ledger.games))

    def _step_over(self, loss: extent.Loss) -> int:
        """Record a loss, and go on beyond it, so that no reader's cursor lies past the log's end.

        After a torn frame the gap is filled. Otherwise a new shard is begun, so that the user can
        still restore the old one.
        """
        extent.record_loss(self._run, loss)
        shard, offset = loss.end
        log.error(
            "%s was cut or cleared, and %d stored games are gone: run `kifumill verify`",
            *(self._run.shards, loss.games),
        )
        if not loss.torn:
            return self._begin_shard(shard + 1)
        shards.fill(shards.shard_path(self._run, shard), self._offset, offset)
        self._offset = offset
        return shard

    def _read_on(self) -> int:
        assert self._shard is not None
        path = shards.shard_path(self._run, self._shard)
        with path.open("ab") as file:
            size = file.tell()
            if size == 0:
                sync_folder(path.parent)
            if size == self._offset:
                return self._shard
            # A killed writer's frames may be in memory only, and we are about to vouch for them.
            os.fsync(file.fileno())
        if tail := self._replay(self._shard, self._offset):
            copy = shards.set_aside(self._run, path, tail[0].start, size)
            log.warning("%s: moved a torn tail at offset %d to %s", path, tail[0].start, copy)
        self._offset = size
        return self._shard

    def _is_newest(self, shard: int) -> bool:
        has_moved_on = self._end is not None and self._end.shard > shard
        if has_moved_on or shards.shard_path(self._run, shard + 1).exists():
            return False
        return self.is_intact

    def _load_closed_shards(self) -> int:
        """Bring the ledger to the start of the newest shard, and return that shard's number."""
        newest = shards.newest_shard(self._run)
        self.ledger, first = self._saved_ledger(newest)
        for shard in range(first, newest):
            self._replay(shard, 0)
        return newest

    def _saved_ledger(self, newest: int) -> tuple[Ledger, int]:
        for shard in reversed(shards.list_ledgers(self._run)):
            if shard > newest:  # it counts games of shards that are gone
                continue
            path = shards.ledger_path(self._run, shard)
            try:
                return Ledger.decode(path.read_bytes()), shard
            except DamagedFileError as error:
                log.warning("%s: %s; rebuilding it from the shards", path, error)
        return Ledger(), min(shards.list_shards(self._run), default=0)

    def _replay(self, shard: int, start: int) -> list[Damage]:
        """Apply a shard's frames to the ledger. Returns the damage that follows the last."""
        path = shards.shard_path(self._run, shard)
        tail: list[Damage] = []
        for found in shards.scan_shard(path, start):
            if isinstance(found, Damage):
                tail.append(found)
                continue
            for damage in tail:
                log.warning("%s: damage at offset %d: %s", path, damage.start, damage.reason)
            tail.clear()
            self._apply(found.header)
            self._last = found._replace(batch=b"")
        return tail

    def _begin_shard(self, shard: int) -> int:
        path = shards.ledger_path(self._run, shard)
        path.parent.mkdir(exist_ok=True)
        remove_drafts(path.parent)
        write_atomic(path, self.ledger.encode())
        shards.shard_path(self._run, shard).touch()
        sync_folder(self._run.shards)
        for other in shards.list_ledgers(self._run):
            if other not in (shard - 1, shard):
                shards.ledger_path(self._run, other).unlink()
        self._shard, self._offset, self._last, self._trim_due = shard, 0, None, True
        return shard

    def _write(self, shard: int) -> None:
        path, data = shards.shard_path(self._run, shard), b"".join(each for _, each in self._frames)
        try:
            with path.open("ab") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):  # failing that, the next transaction finds a torn tail
                self._take_back(path)
            raise
        self._offset += len(data)
        header, frame = self._frames[-1]
        self._last = Frame(self._offset - len(frame), self._offset, header, b"")

    def _take_back(self, path: Path) -> None:
        """A reader may have its cursor after any whole frame, so their room is not used again."""
        ends = accumulate((len(frame) for _, frame in self._frames), initial=self._offset)
        size = path.stat().st_size
        seen = max((end for end in ends if end <= size), default=size)
        os.truncate(path, self._offset)
        if seen > self._offset:
            os.truncate(path, seen)  # a hole, which needs no room if the filler finds none
            shards.fill(path, self._offset, seen)

    def _note_end(self, shard: int) -> None:
        with suppress(OSError):  # the transaction is committed, and must not seem to have failed
            end = extent.End(
                extent.EXTENT_FORMAT,
                shard,
                self._offset,
                self._last.start if self._last else self._offset,
                self.ledger.games,
                self._first_shard,
                extent.inode(self._run) if self.is_live else 0,
            )
            if end != self._end:
                extent.write_end(self._run, end)
                self._end = end

    def _trim(self, newest: int) -> None:
        """Retention. The newest shard stays, and must hold a frame: it carries the totals."""
        self._trim_due = False
        if not self._storage.keep_gb or (self._defers_to_trainer and self._run.has_had_collector):
            return
        room = self._storage.keep_gb * 2**30
        try:
            for shard in reversed(shards.list_shards(self._run)):
                path = shards.shard_path(self._run, shard)
                room -= path.stat().st_size
                if room < 0 and shard != newest:
                    self._first_shard = max(self._first_shard, shard + 1)
                    self._note_end(newest)  # first, or `verify` might miss the shard
                    path.unlink()
                    log.info("deleted %s, as storage.keep_gb asks", path)
        except OSError as error:  # the transaction is committed, and must not seem to have failed
            log.warning("could not delete old shards: %s", error)


def read_ledger(run: RunFolder) -> Ledger:
    """The ledger as it stands, without the lock and without a write."""
    reader = ShardLog(run, StorageSettings())
    reader._replay(reader._load_closed_shards(), 0)
    return reader.ledger
