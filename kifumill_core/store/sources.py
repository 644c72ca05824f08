"""Imported games, with the marks by which a run takes each file and each other run once.

A mark is a number that the ledger keeps under a key. It is written in the same transaction as the
games that it speaks of, so it holds through kills, restores and retention.

| key | mark |
|---|---|
| a file's digest | the records that have been read, or `WHOLE_SOURCE` |
| the digest of a file's first 2^k bytes, and a slot | the size of a file that begins with them |
| `_UNSIZED` | 1 + the files that were imported before sizes were kept |
"""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game_batch import read_header
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Frame, Kind
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import Totals
from kifumill_core.store.shards import list_shards, scan_shard, shard_path

_UNSIZED = "files without sizes"


class Content(NamedTuple):
    """What a file is known by."""

    key: str
    """The digest of all of it."""
    size: int
    anchor: str
    """The digest of its first 2^k bytes, for the largest such length that it has."""


class Part(NamedTuple):
    """Legal games of one file, as many as make a game batch."""

    records: Sequence[int]
    """For each game its place in the file, from 1 and rising."""
    batch: bytes
    encode_from: Callable[[int], bytes]
    """The batch of the games from this index on."""


class SourceLog:
    """Safe beside a collector and other writers. For one thread at a time."""

    def __init__(self, run: RunFolder, storage: StorageSettings | None = None) -> None:
        self._run, self._log = run, ShardLog(run, storage or StorageSettings())

    def refresh(self) -> None:
        """Learn what other writers have added. Marks are as of this or the last write."""
        with self._log.transaction():
            pass

    def mark(self, key: str) -> int:
        """0 if there is none."""
        return self._log.ledger.mark(source_id(key))

    def has_whole(self, source: bytes) -> bool:
        """Whether the file with this `source_id` has been imported to its end."""
        return self._log.ledger.mark(source) == WHOLE_SOURCE

    def sizes_after(self, anchor: str) -> list[int]:
        """The sizes of the imported files that have this `Content.anchor`."""
        return list(takewhile(bool, (self.mark(f"{anchor} {slot}") for slot in count())))

    @property
    def has_unsized(self) -> bool:
        """Whether the run holds files that a release imported without keeping their sizes."""
        return self._unsized_mark() > 1

    @cached_property
    def games_by_file(self) -> frozenset[int]:
        """How many games each imported file gave, as far as the kept shards tell."""
        counts = {
            found.header.source: found.header.sequence
            for number in list_shards(self._run)
            for found in scan_shard(shard_path(self._run, number), batches=False)
            if isinstance(found, Frame)
            and found.header.kind == Kind.IMPORTED
            and found.header.games
        }
        return frozenset(counts.values())

    def add_parts(self, content: Content, parts: Sequence[Part], *, last: bool) -> Totals:
        """Store a file's next games, and count them. `last` says that the file has no more.

        Games that another importer of the same file has stored meanwhile are left out.
        """
        source, added = source_id(content.key), []
        with self._transaction():
            if content.size not in (sizes := self.sizes_after(content.anchor)):
                self._set(source_id(f"{content.anchor} {len(sizes)}"), content.size)
            for part in parts:
                stored = bisect_right(part.records, self._log.ledger.mark(source), key=int)
                if stored < len(part.records):
                    added.append(part.encode_from(stored) if stored else part.batch)
                    self._log.add(Kind.IMPORTED, added[-1], source, int(part.records[-1]))
            if last:
                self._set(source, WHOLE_SOURCE)
        return _totals(added)

    def add_batches(self, batches: Sequence[bytes], marks: Mapping[bytes, int]) -> Totals:
        """Store another run's game batches as they are, and then set marks, by `source_id`."""
        with self._transaction():
            for batch in batches:
                self._log.add(Kind.GAMES, batch)
            for source, mark in marks.items():
                self._set(source, mark)
        return _totals(batches)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._log.transaction():
            self._set(source_id(_UNSIZED), self._unsized_mark())
            yield

    def _unsized_mark(self) -> int:
        marks = self._log.ledger.marks.values()
        return self.mark(_UNSIZED) or 1 + sum(mark == WHOLE_SOURCE for mark in marks)

    def _set(self, source: bytes, mark: int) -> None:
        if self._log.ledger.mark(source) != mark:
            self._log.add(Kind.IMPORTED, source=source, sequence=mark)


def source_id(key: str) -> bytes:
    """The 16 bytes under which the ledger keeps a key's mark."""
    return hashlib.sha256(key.encode()).digest()[:16]


def _totals(batches: Sequence[bytes]) -> Totals:
    headers = [read_header(batch) for batch in batches]
    return Totals(sum(each.games for each in headers), sum(each.positions for each in headers))
