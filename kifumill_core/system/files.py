"""Crash-safe writes, and locks that die with their process."""

import fcntl
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO


def sync_folder(folder: Path) -> None:
    """Make the creations, renames and deletions in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Readers see the old content or the new, never a part. `durable` also survives power loss."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def remove_drafts(folder: Path) -> None:
    """Clear what a killed `write_atomic` left. Only the folder's one writer may call this."""
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)


def try_lock(path: Path, patience: float = 0.0) -> BinaryIO | None:
    """Take an exclusive lock, held until the returned file closes.

    None if another has it, and still has after `patience` seconds.
    """
    file, deadline = path.open("ab"), time.monotonic() + patience
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
        time.sleep(0.002)


def is_locked(path: Path) -> bool:
    """Looking takes the lock for an instant, so whoever wants it needs some patience."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether an open file is still what `path` names: not hidden, moved, deleted or replaced."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (OSError, ValueError):  # the latter: another thread has just closed it
        return False
