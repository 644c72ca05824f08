"""Keeping indexes in the user's cache, so that a file is indexed once for all commands and nodes.

An index is named for the paths, sizes and times of its files, so a file that changes gets another.
"""

import hashlib
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kifumill_core.formats.books.indexing import (
    FILE_NAMES,
    INDEX_FORMAT,
    Index,
    open_index,
    write_index,
)
from kifumill_core.formats.books.roots import RootFile
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.jit.cache import cache_root
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.files import try_lock, wait_for_lock
from kifumill_core.system.versioned_json import read_stored, write_stored

_KEPT_FROM_BYTES = 16 << 10
"""Less text than this is indexed anew each time, which takes a moment."""
_UNUSED_SECONDS = 30 * 86_400

log = logging.getLogger(__name__)


def indexed(sources: Sequence[Path]) -> tuple[RootFile, Index]:
    """The roots in these files. The first call for them may take long, and logs its progress."""
    stats = [source.stat() for source in sources if source.is_file()]
    if sum(each.st_size for each in stats) < _KEPT_FROM_BYTES and not any(map(is_packed, sources)):
        with tempfile.TemporaryDirectory(prefix="kifumill-") as folder:
            index = write_index(sources, Path(folder))
            return open_index(Path(folder), index), index
    paths = [os.fspath(source.resolve()) for source in sources]
    edition = INDEX_FORMAT, paths, [(each.st_size, each.st_mtime_ns) for each in stats]
    kept = cache_root() / "openings" / hashlib.sha256(ascii(edition).encode()).hexdigest()[:32]
    try:
        index = _read(kept) or _build_alone(sources, kept)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise KifumillError(
            f"no room in {kept.parent} to index {sources[0]}: free some, or set KIFUMILL_CACHE"
        ) from None
    with suppress(OSError):
        os.utime(kept)
    return open_index(kept, index), index


def _read(folder: Path) -> Index | None:
    """None unless the index is whole."""
    with suppress(FileNotFoundError):
        index = read_stored(folder / "index.json", Index, INDEX_FORMAT)
        if index and index.sizes == [(folder / name).stat().st_size for name in FILE_NAMES]:
            return index
    return None


def _build_alone(sources: Sequence[Path], folder: Path) -> Index:
    """Of many jobs that start together, one indexes and the others wait for it."""
    folder.mkdir(parents=True, exist_ok=True)
    if (lock := try_lock(folder / "lock")) is None:
        log.info("waiting for another process that is indexing %s", sources[0])
        lock = wait_for_lock(folder / "lock")
    with lock:
        if index := _read(folder):
            return index
        origin = os.fsencode(f"{_builder()}\n{sources[0].resolve()}")
        _prune(folder, origin)
        (folder / "origin").write_bytes(origin)
        try:
            return _build(sources, folder)
        except BaseException:
            for name in FILE_NAMES:
                (folder / name).unlink(missing_ok=True)
            raise


def _build(sources: Sequence[Path], folder: Path) -> Index:
    (folder / "index.json").unlink(missing_ok=True)
    index = write_index(sources, folder)
    for name in FILE_NAMES:
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())
    write_stored(folder / "index.json", index)
    return index


def _builder() -> str:
    return f"{socket.gethostname()}, format {INDEX_FORMAT}"


def _prune(newcomer: Path, origin: bytes) -> None:
    """Delete indexes that are long unused, and our own whose file has changed or gone.

    Another machine's may be of a file that only it can see, and another release's may be in use.
    """
    for folder in set(newcomer.parent.iterdir()) - {newcomer}:
        with suppress(OSError):
            theirs = (folder / "origin").read_bytes()
            builder, _, path = os.fsdecode(theirs).partition("\n")
            is_gone = builder == _builder() and not Path(path).exists()
            if (
                theirs == origin
                or is_gone
                or time.time() - folder.stat().st_mtime > _UNUSED_SECONDS
            ):
                shutil.rmtree(folder)
