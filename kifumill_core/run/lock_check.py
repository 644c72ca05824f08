"""Finding out that a run folder's locks do not hold across nodes.

Under Lustre's `localflock` or NFS's `nolock`, `flock` succeeds on two nodes at once, and two
processes would write one shard or play one spool. So the trainer is a witness: it holds a lock, and
counts up in RUN/status/witness.json. Whoever gets that lock while the count goes on has the proof.
No clocks are compared.
"""

import errno
import fcntl
import logging
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_at, try_lock
from kifumill_core.system.threads import repeating
from kifumill_core.system.versioned_json import read_stored, write_stored

WITNESS_FORMAT = 1
BEAT_SECONDS = 1.0
_BEATS_AWAITED = 5
_LOCAL_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_REMEDY = "mount it with `flock` (Lustre) or without `nolock` and `local_lock` (NFS)"

log = logging.getLogger(__name__)


class _Beat(msgspec.Struct, frozen=True):
    format: int
    host: str
    trainer: str
    """Drawn each time that it takes the lock."""
    count: int


def check_locks(run: RunFolder) -> None:
    """Refuse a folder whose locks let this node in while a trainer on another node holds them.

    It waits a few seconds only if the last trainer was on another node and was killed.
    """
    _warn_of_mount(run.path.resolve())
    first = _read_beat(run)
    if _is_held(run) or first is None or first.host == socket.gethostname():
        return
    counts = set()
    for _ in range(10 * _BEATS_AWAITED):
        time.sleep(BEAT_SECONDS / 10)
        if (beat := _read_beat(run)) is None or beat.trainer != first.trainer:
            return
        counts.add(beat.count)
        if len(counts) > 2:  # one new count could be the last of a trainer that has just died
            raise _broken_locks(run, beat.host)


class Witness:
    """The trainer's side. Its thread sets `fault`, and the launcher reads it."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._lock_path = _lock_path(run)
        self._lock: BinaryIO | None = None
        self._beat = _Beat(WITNESS_FORMAT, socket.gethostname(), "", 0)
        self._rival: _Beat | None = None
        self.fault: KifumillError | None = None
        """Set in one of two trainers that started at the same moment and both got the lock."""

    @contextmanager
    def testifying(self) -> Iterator[None]:
        """Hold the lock and count up meanwhile. Raises if another trainer has it."""
        if not self._hold_lock():
            raise KifumillError(
                f"a trainer is already running on {self._run.path}: stop it, or change --dir"
            )
        for draft in self._run.status.glob(".witness.json.*.tmp"):
            draft.unlink(missing_ok=True)
        self._count()
        try:
            with repeating("witness", BEAT_SECONDS, self._take_turn):
                yield
        finally:
            with suppress(OSError):
                self._run.witness.unlink()
            if self._lock:
                self._lock.close()

    def _take_turn(self) -> None:
        if self.fault is None:
            self._look_for_rival()
            with suppress(OSError):
                if self._hold_lock():
                    self._count()

    def _hold_lock(self) -> bool:
        """A folder that is restored has a new lock file, which no one held for a moment.

        A new name tells those who took the lock in that moment that they have proved nothing.
        """
        if self._lock and is_at(self._lock, self._lock_path):
            return True
        if self._lock:
            self._lock.close()
        self._lock = None
        self._beat = msgspec.structs.replace(self._beat, trainer=secrets.token_hex(8))
        self._lock = try_lock(self._lock_path, patience=2 * BEAT_SECONDS)
        return self._lock is not None

    def _look_for_rival(self) -> None:
        """Note another node's trainer only if its count rises: a backup may restore an old beat."""
        with suppress(OSError, KifumillError):
            rival = _read_beat(self._run)
            if rival is None or rival.host == self._beat.host:
                return
            before, self._rival = self._rival, rival
            alive = before and before.trainer == rival.trainer and before.count < rival.count
            if alive and rival.trainer < self._beat.trainer:  # so that exactly one gives way
                self.fault = _broken_locks(self._run, rival.host)

    def _count(self) -> None:
        self._beat = msgspec.structs.replace(self._beat, count=self._beat.count + 1)
        with suppress(OSError):  # a full disk, which others report
            write_stored(self._run.witness, self._beat, durable=False)


def _is_held(run: RunFolder) -> bool:
    try:
        with _lock_path(run).open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise KifumillError(
                f"the file system of {run.path} has no locks ({error.strerror}): {_REMEDY}"
            ) from None
        return True  # as on a full disk: nothing is proved, and a later write will say more
    return False


@cache
def _warn_of_mount(folder: Path) -> None:
    """Warn of a mount whose locks are local. It is not refused, as one node can use it safely."""
    mounts = [
        each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)
    ]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if mount and (found := _LOCAL_OPTIONS & set(mount.opts.split(","))):
        log.warning(
            "%s is mounted with %s, so its locks hold on one node only: to use %s from several, %s",
            *(mount.mountpoint, min(found), folder, _REMEDY),
        )


def _broken_locks(run: RunFolder, host: str) -> KifumillError:
    return KifumillError(
        f"locks in {run.path} do not hold across nodes, for this one got a lock that the trainer "
        f"on {host} holds: {_REMEDY}, or give each worker a --spool of its own and run all else "
        "on the trainer's node"
    )


def _read_beat(run: RunFolder) -> _Beat | None:
    return read_stored(run.witness, _Beat, WITNESS_FORMAT)


def _lock_path(run: RunFolder) -> Path:
    return run.path / "witness.lock"
