"""Imported games, with the marks by which a run takes each file and each other run once.

A mark is a number that the ledger keeps under a key. It is written in the same transaction as the
games that it speaks of, so it holds through kills, restores and retention.

| key | mark |
|---|---|
| a file's digest | the records that have been read, or `WHOLE_SOURCE` |
| the digest of a file's first 2^k bytes, and a slot | the size of a file that begins with them |
| a file's source, and "scale" | twice its score scale in hundredths, plus 1 if the user gave it |
"""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.formats.scores import SCALE
from kifumill_core.records.game_batch import read_header
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import NO_SOURCE, Frame, Kind
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import Totals
from kifumill_core.store.rescaling import FileScale, add_scales, is_from_a_file, read_scales
from kifumill_core.store.shards import list_frames, list_shards, scan_shard, shard_path
from kifumill_core.system.errors import KifumillError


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


class Copy(NamedTuple):
    """Another run's game batch. If it came from a file, it keeps that source and its place."""

    batch: bytes
    source: bytes = NO_SOURCE
    sequence: int = 0


class SourceLog:
    """Safe beside a collector and other writers. For one thread at a time."""

    def __init__(self, run: RunFolder, storage: StorageSettings | None = None) -> None:
        self._run, self._log = run, ShardLog(run, storage or StorageSettings())
        self._unsaved_scales: dict[str, FileScale] = {}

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

    def scale_of(self, source: bytes) -> FileScale | None:
        """None for a new file, and for one that an earlier release or another run imported."""
        name = source.hex()
        if scale := self._unsaved_scales.get(name) or read_scales(self._run.shards).files.get(name):
            return scale
        hundredths, given = divmod(self._log.ledger.mark(_scale_source(source)), 2)
        stored = SCALE if hundredths == round(100 * SCALE) else hundredths / 100
        return FileScale(stored, stored, bool(given)) if hundredths else None

    def set_scale(self, source: bytes, scale: FileScale) -> None:
        """Readers see it after `save_scales`."""
        self._unsaved_scales[source.hex()] = scale

    def save_scales(self) -> None:
        """Save all the scales that were set, in one step, since each save rewrites the file."""
        if self._unsaved_scales:
            with self._log.transaction():
                add_scales(self._run.shards, self._unsaved_scales, {})
            self._unsaved_scales = {}

    def owner_of(self, source: bytes) -> bytes:
        """The source under which a file's games are stored."""
        owner = read_scales(self._run.shards).beginnings.get(source.hex())
        return bytes.fromhex(owner) if owner else source

    def add_sound_beginning(self, beginning: Content, damaged: Content) -> None:
        """Note that the games of `damaged` are all those of a file that ends before its damage."""
        if self.has_whole(source_id(beginning.key)):
            return
        with self._log.transaction():
            link = {source_id(beginning.key).hex(): source_id(damaged.key).hex()}
            add_scales(self._run.shards, {}, link)
        self.add_parts(beginning, [], last=True)

    def has_games_of(self, source: bytes) -> bool:
        """Whether the shards hold games of a file. They are listed once, and anew after a merge."""
        return source in self._places

    def batches_of(self, source: bytes) -> Iterator[tuple[int, bytes]]:
        """A file's batches as they are stored, each with the number of its last record."""
        for number, start in self._places.get(source, ()):
            found = next(scan_shard(shard_path(self._run, number), start), None)
            if isinstance(found, Frame):
                yield found.header.sequence, found.batch

    @cached_property
    def _places(self) -> dict[bytes, list[tuple[int, int]]]:
        """The shards and offsets of each file's batches."""
        places = defaultdict(list)
        for number in list_shards(self._run):
            for found in list_frames(self._run, number):
                if found.header.games and is_from_a_file(found.header):
                    places[found.header.source].append((number, found.start))
        return places

    def add_parts(
        self, content: Content, parts: Sequence[Part], *, last: bool, scale: FileScale | None = None
    ) -> Totals:
        """Store a file's next games, and count them. `last` says that the file has no more.

        Games that another importer of the same file has stored meanwhile are left out. The parts
        were read at the `stored` of `scale`.
        """
        source, added = source_id(content.key), []
        with self._log.transaction():
            if scale:
                self._note_scale(source, scale)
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

    def _note_scale(self, source: bytes, scale: FileScale) -> None:
        hundredths = round(100 * scale.stored)
        if (noted := self._log.ledger.mark(_scale_source(source)) // 2) == 0:
            self._set(_scale_source(source), 2 * hundredths + scale.given)
        elif noted != hundredths:
            raise KifumillError(
                f"another import is reading this file at a scale of {noted / 100:g}: let it end, "
                "and import the file again"
            )

    def add_batches(self, batches: Sequence[Copy], marks: Mapping[bytes, int]) -> Totals:
        """Store another run's game batches as they are, and then set marks, by `source_id`."""
        with self._log.transaction():
            for copy in batches:
                self._log.add(Kind.GAMES, *copy)
            for source, mark in marks.items():
                self._set(source, mark)
        vars(self).pop("_places", None)
        return _totals([copy.batch for copy in batches])

    def _set(self, source: bytes, mark: int) -> None:
        if self._log.ledger.mark(source) != mark:
            self._log.add(Kind.IMPORTED, source=source, sequence=mark)


def source_id(key: str) -> bytes:
    """The 16 bytes under which the ledger keeps a key's mark."""
    return hashlib.sha256(key.encode()).digest()[:16]


def _scale_source(source: bytes) -> bytes:
    return source_id(f"{source.hex()} scale")


def _totals(batches: Sequence[bytes]) -> Totals:
    headers = [read_header(batch) for batch in batches]
    return Totals(sum(each.games for each in headers), sum(each.positions for each in headers))
