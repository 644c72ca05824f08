"""Writing a file that one command at a time may write, and that is named only once it is whole."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder, try_lock


def write_joined(path: Path, records: Iterable[bytes], separator: bytes = b"") -> None:
    """Write one file, with `separator` between the records. It replaces `path` once it is whole."""
    if path.is_dir():
        raise KifumillError(f"{path} is a folder: name a file to write")
    with draft_of(path) as draft, draft.open("wb") as file:
        for index, record in enumerate(records):
            file.write(separator + record if index else record)
        sync_file(file)
        draft.replace(path)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and refuse to go on if another command is writing `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if (lock := try_lock(lock_path := path.with_name(f".{path.name}.lock"))) is None:
        raise KifumillError(f"another command is writing {path}: wait, or choose another name")
    with lock:
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """The draft's name is fixed, so that an export clears what a killed one left."""
    try:
        with sole_writer(path):
            remove(draft := path.with_name(f".{path.name}.partial"))
            try:
                yield draft
                sync_folder(path.parent)
            finally:
                remove(draft)
    except OSError as error:
        raise KifumillError(
            f"cannot export to {path} ({error}): make room, or choose another place"
        ) from None


def sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
