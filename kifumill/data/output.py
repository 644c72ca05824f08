"""An export's file, which has its final name only once it is whole."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder, try_lock
from kifumill_core.system.versioned_json import read_stored, write_stored

FOLDER_MARK_FORMAT = 1


class FolderMark(msgspec.Struct):
    """`.NAME.games`, which tells a folder of exported games from one that a user has worked in."""

    format: int
    listings: list[str]
    """Digests of the names, sizes and times in it: the export's own, and the one it replaced."""


def write_joined(path: Path, records: Iterable[bytes], separator: bytes = b"") -> None:
    """Write one file, with `separator` between the records. It replaces `path` once it is whole."""
    if path.is_dir():
        raise KifumillError(f"{path} is a folder: name a file to write")
    with _draft_of(path) as draft, draft.open("wb") as file:
        for index, record in enumerate(records):
            file.write(separator + record if index else record)
        _sync(file)
        draft.replace(path)


def write_apart(path: Path, records: Iterable[bytes]) -> None:
    """For a format with one game to a file. Several games make `path` a folder of such files.

    It replaces a folder only if that is empty, or is just as an earlier export left it.
    """
    _own_listings(path)
    with _draft_of(path) as draft:
        draft.mkdir()
        whole = draft
        for number, record in enumerate(records, 1):
            game = draft / f"{number:06d}{path.suffix}"
            with game.open("wb") as file:
                file.write(record)
                _sync(file)
            whole = game if number == 1 else draft
        sync_folder(draft)
        listings = _own_listings(path)
        if whole == draft:
            mark = FolderMark(FOLDER_MARK_FORMAT, [_listing(draft), *listings])
            write_stored(_mark_path(path), mark)
        earlier = path.with_name(f".{path.name}.old")
        _remove(earlier)
        if path.exists():  # a rename does not replace a folder
            path.rename(earlier)
        whole.rename(path)
        _remove(earlier)


def _own_listings(path: Path) -> list[str]:
    """The listing of the folder at `path`, if there is one. Refuses one that must stay."""
    if not (path.is_dir() and any(path.iterdir())):
        return []
    mark = read_stored(_mark_path(path), FolderMark, FOLDER_MARK_FORMAT)
    if mark is None or (listing := _listing(path)) not in mark.listings:
        raise KifumillError(
            f"{path} is a folder with other files in it than an export is known to have left: "
            "choose another name, or move it away"
        )
    return [listing]


def _listing(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        status = path.lstat()
        digest.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _mark_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.games")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """The draft's name is fixed, so that an export clears what a killed one left."""
    draft, lock_path = (path.with_name(f".{path.name}.{end}") for end in ("partial", "lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(lock_path)) is None:
            raise KifumillError(f"another export is writing {path}: wait, or choose another name")
        with lock:
            try:
                _remove(draft)
                yield draft
                sync_folder(path.parent)
            finally:
                _remove(draft)
                lock_path.unlink(missing_ok=True)
    except OSError as error:
        raise KifumillError(
            f"cannot export to {path} ({error}): make room, or choose another place"
        ) from None


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
