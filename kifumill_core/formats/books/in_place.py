"""Large files of fixed-size records, which are read where they lie and need no index."""

import hashlib
import logging
import os
from pathlib import Path

from kifumill_core.formats.books import indexing, ybb
from kifumill_core.formats.books.roots import LAYOUTS, RandomAccessFile, RootFile, Stretch
from kifumill_core.formats.teacher.base import HEAD_BYTES
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text, open_input

_SAMPLED_BLOCKS, _SAMPLED_BYTES = 16, 4096

log = logging.getLogger(__name__)


def is_read_in_place(path: Path) -> bool:
    """Whether it has too many records to check them all beforehand."""
    if path.suffix.lower() not in LAYOUTS or not path.is_file():
        return False
    return _stretch_of(path).count > indexing.CHECKED_WHOLE


def open_in_place(path: Path, stays_open: bool) -> tuple[RootFile, str]:
    """The roots, and a digest of the file's size and of a few blocks: all could take hours."""
    stretch, file = _stretch_of(path), _WatchedFile(path, stays_open)
    if not stretch.start and path.stat().st_size % LAYOUTS[stretch.extension].record_bytes:
        log.warning(
            "skipped %s, record %d: %s", stretch.label, stretch.count + 1, indexing.CUT_SHORT
        )
    return RootFile([stretch], file), file.digest


def _stretch_of(path: Path) -> Stretch:
    with open_input(path) as file:
        head, size = file.read(HEAD_BYTES), file.seek(0, os.SEEK_END)
    label, extension = as_text(str(path)), path.suffix.lower()
    if extension != ybb.EXTENSION:
        LAYOUTS[extension].check_head(head, label)
        return Stretch(label, extension, 0, size // LAYOUTS[extension].record_bytes)
    count = ybb.count_entries(label, head[: ybb.HEADER.size])
    ybb.require_entries(label, count, size - ybb.HEADER.size)
    return Stretch(label, extension, ybb.HEADER.size, count)


class _WatchedFile(RandomAccessFile):
    """A user's file, which must stay the book that it was. It may be touched, or grow."""

    def __init__(self, path: Path, stays_open: bool) -> None:
        super().__init__(path, stays_open)
        status = self._status()
        self._size, self._written = status.st_size, status.st_mtime_ns
        self.digest = self._sample()

    def read(self, offset: int, size: int) -> bytes:
        data = super().read(offset, size)
        if (written := self._status().st_mtime_ns) != self._written:
            if self._sample() != self.digest:
                raise KifumillError(f"{self._path} was rewritten while in use: start again")
            self._written = written
        return data

    def _status(self) -> os.stat_result:
        return self._path.stat() if self._descriptor is None else os.fstat(self._descriptor)

    def _sample(self) -> str:
        digest, length = hashlib.sha256(f"{self._size}".encode()), min(self._size, _SAMPLED_BYTES)
        for block in range(_SAMPLED_BLOCKS):
            offset = (self._size - length) * block // (_SAMPLED_BLOCKS - 1)
            digest.update(super().read(offset, length))
        return digest.hexdigest()
