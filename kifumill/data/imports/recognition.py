"""Knowing a file by its content, and finding the beginning of it that a run already has.

A file has grown if one of its beginnings has the digest of a file that was imported. To try every
length would be slow, so a run keeps each file's size under the digest of its first 2^k bytes.
"""

import hashlib
import heapq
from collections.abc import Iterable
from functools import partial
from typing import BinaryIO, NamedTuple

from kifumill_core.formats.imported import Skip
from kifumill_core.formats.text.kifu import plain_lines
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.sources import Content, SourceLog

_BLOCK = 1 << 20


class Recognised(NamedTuple):
    """What a file is known by, and how much of it the run has."""

    content: Content
    skip: Skip
    earlier: list[str]
    """The keys of its beginnings that the run has, shortest first. Its own may be the last."""


def recognise_binary(file: BinaryIO, sources: SourceLog) -> Recognised:
    """Read a file to its end."""
    digest = _Digest(sources, b"")
    for block in iter(partial(file.read, _BLOCK), b""):
        digest.feed(block)
    return digest.finish()


def recognise_text(lines: Iterable[str], sources: SourceLog) -> Recognised:
    """The same for a text. Its encoding, line ends and blank lines make no difference."""
    digest = _Digest(sources, b"\n")
    known_lines, separator = 0, ""
    for number, text in plain_lines(lines):
        known = digest.known_bytes
        digest.feed(f"{separator}{text}".encode())
        separator = "\n"
        if digest.known_bytes > known:
            known_lines = number if digest.known_bytes == digest.size else number - 1
    return digest.finish(known_lines)


class _Digest:
    """SHA-256 of the bytes so far and `ending`, looked up wherever an imported file may end."""

    def __init__(self, sources: SourceLog, ending: bytes) -> None:
        self.size = 0
        self.known_bytes = 0
        """The longest beginning that was imported whole."""
        self.known_records = 0
        """The most that an unfinished import of a beginning has read."""
        self._sources, self._ending = sources, ending
        self._hash, self._anchor = hashlib.sha256(), ""
        self._stops = [1]  # a heap of lengths
        self._earlier: list[str] = []

    def feed(self, data: bytes) -> None:
        while self._stops[0] - self.size <= len(data):
            length = heapq.heappop(self._stops) - self.size
            if length:
                self._take(data[:length])
                data = data[length:]
                self._stop()
        self._take(data)

    def _look_up(self) -> None:
        mark = self._sources.mark(key := self._key())
        if mark and key not in self._earlier[-1:]:
            self._earlier.append(key)
        if mark == WHOLE_SOURCE:
            self.known_bytes = self.size
        elif mark > self.known_records:
            self.known_records = mark

    def finish(self, known_lines: int | None = None) -> Recognised:
        self._look_up()
        skip = Skip(self.known_records, self.known_bytes if known_lines is None else known_lines)
        return Recognised(Content(self._key(), self.size, self._anchor), skip, self._earlier)

    def _take(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)

    def _stop(self) -> None:
        self._look_up()
        if self.size.bit_count() == 1:
            self._anchor = self._hash.hexdigest()
            for size in [*self._sources.sizes_after(self._anchor), 2 * self.size]:
                heapq.heappush(self._stops, max(size, self.size))

    def _key(self) -> str:
        ended = self._hash.copy()
        ended.update(self._ending)
        return ended.hexdigest()
