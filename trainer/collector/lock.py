"""The collector's hold on its run folder, which may be hidden, emptied or replaced under it."""

import logging
import os
from contextlib import suppress
from typing import BinaryIO

from kifumill_core.run.folder import RunFolder
from kifumill_core.store import extent, shards
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_at, try_lock
from kifumill_core.transport.address import read_notice

log = logging.getLogger(__name__)

SETTLING_SECONDS = 5.0
"""Shards that have stood still for this long are no longer being copied."""


class RunLock:
    """Takes the collector's lock. Raises KifumillError if another trainer holds it."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._file = self._take()
        self._shards = self._stat()
        self._is_mount = self._shards_are_a_mount()
        self._sizes: object = None
        self._end: extent.End | None = None
        self._still_since = 0.0

    def close(self) -> None:
        with suppress(OSError):  # its mount may be gone
            self._file.close()

    def hindrance(self, is_intact: bool, now: float) -> str:
        """Why nothing may be stored just now. `is_intact`: the log's end is as we left it."""
        with suppress(OSError):
            if is_intact and self._is_held() and os.path.samestat(self._shards, self._stat()):
                self._sizes = self._end = None
                return ""
        if not self._is_our_run():
            self._sizes = self._end = None
            return f"{self._run.path} no longer shows this run: mount or restore it"
        with suppress(OSError):
            if not self._is_held():
                self.close()  # after a remount, this is the same lock under another device number
                self._file = self._take()
            if self._has_settled(now):
                log.warning("going on with the shards that are in %s now", self._run.shards)
                self._shards, self._sizes, self._end = self._stat(), None, None
                return ""
        return f"{self._run.shards} has changed under the trainer: waiting for it to stand still"

    def _take(self) -> BinaryIO:
        lock = try_lock(self._run.collector_lock, patience=0.5)
        if lock is None:
            notice = read_notice(self._run)
            where = f" on {notice.host}" if notice else ""
            raise KifumillError(
                f"a trainer is already running in {self._run.path}{where}: "
                "stop it, or use another --dir"
            )
        return lock

    def _is_held(self) -> bool:
        return is_at(self._file, self._run.collector_lock)

    def _stat(self) -> os.stat_result:
        return self._run.shards.stat()

    def _shards_are_a_mount(self) -> bool:
        return self._stat().st_dev != self._run.path.stat().st_dev

    def _is_our_run(self) -> bool:
        """Shards that had a mount of their own must not be begun again under it."""
        try:
            is_mounted = self._shards_are_a_mount() == self._is_mount
            return is_mounted and RunFolder.open(self._run.path).id == self._run.id
        except (KifumillError, OSError):
            return False

    def _has_settled(self, now: float) -> bool:
        numbers = shards.list_shards(self._run)
        sizes = [(number, shards.shard_size(self._run, number)) for number in numbers]
        end, earlier = extent.read_end(self._run), self._end
        if sizes != self._sizes:
            self._sizes, self._still_since = sizes, now
        self._end = end
        is_being_written = end and earlier and end != earlier and not extent.is_cut(self._run, end)
        return bool(is_being_written) or now - self._still_since >= SETTLING_SECONDS
