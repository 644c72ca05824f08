"""Appending to a run's shards.

Any number of processes may append, each for one transaction at a time under the write lock. A
transaction begins by reading what others have added, so its ledger is never stale. One `ShardLog`
belongs to one thread at a time.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.errors import KifumillError
from kifumill_core.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.records import NewerFormatError, read_header
from kifumill_core.run_folder import RunFolder
from kifumill_core.store import shards
from kifumill_core.store.frames import NO_SOURCE, Damage, FrameHeader, Kind, encode_frame
from kifumill_core.store.ledger import Ledger

log = logging.getLogger(__name__)


class ShardLog:
    def __init__(self, run: RunFolder, storage: StorageSettings) -> None:
        self.ledger = Ledger()
        """Current inside a transaction, and as of its end afterwards."""
        self._run = run
        self._storage = storage
        self._shard: int | None = None  # None: the ledger must be read from disk
        self._offset = 0
        self._frames: list[bytes] = []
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
                    self._write(shard, b"".join(self._frames))
            except BaseException:
                self._shard = None
                raise
            finally:
                self._frames.clear()
            if self._trim_due and self._offset:
                self._trim(shard)

    def add(
        self, kind: Kind, batch: bytes = b"", source: bytes = NO_SOURCE, sequence: int = 0
    ) -> None:
        """Only inside a transaction."""
        games = positions = 0
        if batch:
            sizes = read_header(batch)
            games, positions = sizes.games, sizes.positions
        totals = self.ledger.games + games, self.ledger.positions + positions
        header = FrameHeader(kind, source, sequence, games, positions, *totals)
        self._frames.append(encode_frame(header, batch))
        self.ledger.apply(header)

    def _catch_up(self) -> int:
        if self._shard is None or not self._is_newest(self._shard):
            self._shard = self._load_closed_shards()
            self._offset = 0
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
        try:
            intact = shards.shard_path(self._run, shard).stat().st_size >= self._offset
        except FileNotFoundError:
            return False
        return intact and not shards.shard_path(self._run, shard + 1).exists()

    def _load_closed_shards(self) -> int:
        """Bring the ledger to the start of the newest shard, and return that shard's number."""
        newest = shards.newest_shard(self._run)
        self.ledger, first = self._saved_ledger(newest)
        for shard in range(first, newest):
            self._replay(shard, 0)
        return newest

    def _saved_ledger(self, newest: int) -> tuple[Ledger, int]:
        for shard in reversed(shards.list_ledgers(self._run)):
            if shard > newest:  # it speaks of games that are not here
                continue
            path = shards.ledger_path(self._run, shard)
            try:
                return Ledger.decode(path.read_bytes()), shard
            except NewerFormatError:
                raise
            except KifumillError as error:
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
            self.ledger.apply(found.header)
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
        self._shard, self._offset, self._trim_due = shard, 0, True
        return shard

    def _write(self, shard: int, data: bytes) -> None:
        path = shards.shard_path(self._run, shard)
        try:
            with path.open("ab") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):  # failing that, the next transaction finds a torn tail
                os.truncate(path, self._offset)
            raise
        self._offset += len(data)

    def _trim(self, newest: int) -> None:
        """Retention. The newest shard stays, and must hold a frame: it carries the totals."""
        self._trim_due = False
        if not self._storage.keep_gb:
            return
        room = self._storage.keep_gb * 2**30
        try:
            for shard in reversed(shards.list_shards(self._run)):
                path = shards.shard_path(self._run, shard)
                room -= path.stat().st_size
                if room < 0 and shard != newest:
                    path.unlink()
                    log.info("deleted %s, as storage.keep_gb asks", path)
        except OSError as error:  # the transaction is committed, and must not seem to have failed
            log.warning("could not delete old shards: %s", error)
