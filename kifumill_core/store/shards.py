"""Where a run's shards lie, and the few things that are done to one as a file."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import FILLER, Damage, Frame, scan
from kifumill_core.system.files import try_lock, wait_for_lock, write_atomic


def shard_path(run: RunFolder, number: int) -> Path:
    """The file of the shard with this number, whether or not it exists."""
    return run.shards / f"{number:06d}.kms"


def shard_size(run: RunFolder, number: int) -> int | None:
    """In bytes. None if the shard is not there."""
    try:
        return shard_path(run, number).stat().st_size
    except FileNotFoundError:
        return None


def ledger_path(run: RunFolder, number: int) -> Path:
    """The ledger as it stood when shard `number` began. Only the last two are kept."""
    return run.shards / "ledger" / f"{number:06d}.kml"


def aside_folder(run: RunFolder) -> Path:
    """Where damaged bytes and rejected game batches are kept."""
    return run.path / "set-aside"


def list_shards(run: RunFolder) -> list[int]:
    """The numbers of those that are kept, in order."""
    return _numbers(run.shards, ".kms")


def list_ledgers(run: RunFolder) -> list[int]:
    """The numbers of the shards that have a ledger, in order."""
    return _numbers(ledger_path(run, 0).parent, ".kml")


def newest_shard(run: RunFolder) -> int:
    """0 in an empty run. The ledgers' names spare us a listing that grows with the run."""
    known = [number for number in list_ledgers(run) if shard_path(run, number).exists()]
    number = max(known or list_shards(run), default=0)
    while shard_path(run, number + 1).exists():
        number += 1
    return number


def scan_shard(path: Path, start: int = 0, *, batches: bool = True) -> Iterator[Frame | Damage]:
    """Up to the size that the shard has now. Nothing, if it is gone."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        yield from scan(file, start, os.fstat(file.fileno()).st_size, batches=batches)


def lock_path(run: RunFolder) -> Path:
    """The file whose lock a process holds while it writes to the shards."""
    return run.shards / "write.lock"


@contextmanager
def write_lock(run: RunFolder, patience: float | None = None) -> Iterator[None]:
    """Held by whoever changes a shard, for as long as one change takes.

    Raises BlockingIOError if it is not to be had within `patience` seconds.
    """
    file = wait_for_lock(lock_path(run)) if patience is None else try_lock(lock_path(run), patience)
    if file is None:
        raise BlockingIOError(errno.EWOULDBLOCK, f"another process holds {lock_path(run)}")
    with file:
        yield


def set_aside(run: RunFolder, path: Path, start: int, end: int) -> Path:
    """Move a shard's bytes to a file of their own, leaving filler. Needs the write lock."""
    with path.open("r+b") as file:
        file.seek(start)
        data = file.read(end - start)
        # Named by content too, so that a second go at a half-filled range overwrites nothing.
        copy = aside_folder(run) / f"{path.name}.{start}.{hashlib.sha256(data).hexdigest()[:8]}"
        copy.parent.mkdir(exist_ok=True)
        write_atomic(copy, data)
    fill(path, start, start + len(data))
    return copy


def fill(path: Path, start: int, end: int) -> None:
    """Write filler over a part of a shard, or beyond its end. Needs the write lock."""
    with path.open("r+b") as file:
        file.seek(start)
        file.write(FILLER * (end - start))
        file.flush()
        os.fsync(file.fileno())


def _numbers(folder: Path, suffix: str) -> list[int]:
    stems = (path.stem for path in folder.glob(f"*{suffix}"))
    return sorted(int(stem) for stem in stems if stem.isascii() and stem.isdigit())
