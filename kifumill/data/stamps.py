"""Telling whether a file is still the one that was read or written earlier."""

import os
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Self

import msgspec

from kifumill_core.system.text import as_text

_BLOCK = 1 << 20


class Stamp(msgspec.Struct, frozen=True):
    """A file's size and time. A copy made with `cp -p` has the same, and so may another file."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = _status(path)
        return cls(status.st_size, status.st_mtime_ns)


class Origin(msgspec.Struct, frozen=True):
    """One state of one file. If two are equal, so is the content, without reading it.

    Unequal ones may still have the same content, as after a copy, a move or a `chmod`.
    """

    name: bytes
    """The full path, with links followed."""
    stamp: Stamp
    inode: int
    changed_ns: int
    """The system sets this at every write, and no program can put it back."""

    @classmethod
    def of(cls, path: Path) -> Self:
        status = _status(path)
        stamp = Stamp(status.st_size, status.st_mtime_ns)
        return cls(os.fsencode(path.resolve()), stamp, status.st_ino, status.st_ctime_ns)

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.name))


def _status(path: Path) -> os.stat_result:
    with path.open("rb") as file:  # opening makes NFS ask the server
        return os.fstat(file.fileno())


def checksum(path: Path, start: int, size: int) -> int:
    """The CRC-32 of `size` bytes from `start` on, or of as many of them as there are."""
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while data := file.read(min(size, _BLOCK)):
            crc, size = zlib.crc32(data, crc), size - len(data)
    return crc


@lru_cache(maxsize=1 << 16)
def checksum_of(origin: Origin, start: int, size: int) -> int:
    """As `checksum`, but one state of a file is read once, for all the members of an archive."""
    return checksum(origin.path, start, size)


def shown(path: Path | bytes | str) -> str:
    """A path for a message."""
    return as_text(os.fsdecode(path))
