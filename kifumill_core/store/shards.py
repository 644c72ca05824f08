"""Where a run's shards lie, and the few things that are done to one as a file."""

import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kifumill_core.run.folder import RunFolder, numbered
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


def list_shards(run: RunFolder) -> list[int]:
    """The numbers of those that are kept, in order."""
    return numbered(run.shards, ".kms")


def list_ledgers(run: RunFolder) -> list[int]:
    """The numbers of the shards that have a ledger, in order."""
    return numbered(ledger_path(run, 0).parent, ".kml")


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


def list_frames(run: RunFolder, number: int) -> list[Frame]:
    """A shard's frames, without their game batches. Damage is passed over."""
    found = scan_shard(shard_path(run, number), batches=False)
    return [each for each in found if isinstance(each, Frame)]


def write_lock(run: RunFolder, patience: float | None = None) -> BinaryIO:
    """Take the lock that is held for each change to a shard, until the returned file closes.

    Raises BlockingIOError if another process still has it after `patience` seconds.
    """
    file = wait_for_lock(run.write_lock) if patience is None else try_lock(run.write_lock, patience)
    if file is None:
        raise BlockingIOError(errno.EWOULDBLOCK, f"another process holds {run.write_lock}")
    return file


def set_aside(run: RunFolder, path: Path, start: int, end: int) -> Path:
    """Move a shard's bytes to a file of their own, leaving filler. Needs the write lock."""
    with path.open("r+b") as file:
        file.seek(start)
        data = file.read(end - start)
        # Named by content too, so that a second go at a half-filled range overwrites nothing.
        copy = run.set_aside / f"{path.name}.{start}.{hashlib.sha256(data).hexdigest()[:8]}"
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
