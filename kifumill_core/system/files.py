"""Crash-safe writes, and locks that die with their process."""

import fcntl
import hashlib
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO, cast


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


def is_there(path: Path) -> bool:
    """`Path.exists` in Python 3.14 takes any error for absence. This raises OSError over those."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def file_sha256(path: Path) -> str:
    """In hex, as `sha256sum` gives it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_private_folder(folder: Path) -> Path:
    """Make a folder that only this user can enter, at a name that others may have taken first.

    Raises PermissionError if one has.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_ours(folder):
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def is_ours(path: Path) -> bool:
    """Whether this user owns the path. A link is judged by its own owner, who can redirect it."""
    return path.lstat().st_uid == os.geteuid()


def remove_drafts(folder: Path) -> None:
    """Clear what a killed `write_atomic` left. Only the folder's one writer may call this."""
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)


def wait_for_lock(path: Path, *, shared: bool = False, mode: str = "a+b") -> BinaryIO:
    """Take a lock, held until the returned file closes. Many can hold a `shared` one at once.

    `mode` is that of `open`. With "rb", the file must exist, and its folder may be read-only.
    """
    file = cast(BinaryIO, path.open(mode))
    try:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    except BaseException:
        file.close()
        raise
    return file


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
    """Whether a process holds the exclusive lock.

    Looking takes the lock for an instant, so a `try_lock` of the same file needs some patience.
    """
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
