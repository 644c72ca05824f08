"""Runs and teacher files as one loader's share of their samples, for `kifumill.batches`.

A source's positions are numbered in order, and cut into stripes that the loaders take in turn. A
game belongs to the stripe of its first position. So a loader tells from a batch's header whether
any of it is its own, and loaders agree on the shares even while a run grows.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.replay.samples import Samples, as_samples, cut, newest, unroll_batches
from kifumill_core.replay.teacher_files import BLOCK_RECORDS, TeacherFile, open_teacher_files
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import (
    Cursor,
    StoredGameBatch,
    game_batches_backwards,
    read_game_batches,
    read_totals,
)
from kifumill_core.store.shards import newest_shard, shard_size

_NARROWEST, _WIDEST = 16, 65_536
_PIECE_BLOCKS = 128
_READ_AHEAD, _READ_AHEAD_IN_ALL = 8192, 262_144
"""About the most samples that one file reads at a time, and that all of a list's files do."""


class Stripes:
    """Which positions of a source are one loader's.

    Stripes start narrow and widen, so that a small source is shared evenly too. For the `newest`
    samples alone they have one width, which gives each loader about two.
    """

    def __init__(self, index: int, count: int, newest: int | None) -> None:
        self.index, self.count = index, count
        self._rounds = [0]
        self._widths = [min(_WIDEST, max(_NARROWEST, (newest or 0) // (2 * count)))]
        while newest is None and self._widths[-1] < _WIDEST:
            self._rounds.append(self._rounds[-1] + count * self._widths[-1])
            self._widths.append(max(_NARROWEST, self._rounds[-1] // (3 * count)))

    def has_any(self, first: int, last: int) -> bool:
        """Whether any position from `first` to `last` is this loader's."""
        low, high = self._stripe(first), self._stripe(last)
        return (self.index - low) % self.count <= high - low

    def has(self, positions: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of them is this loader's."""
        if self.count == 1:
            return np.ones(len(positions), np.bool_)
        laps = np.searchsorted(self._rounds, positions, "right") - 1
        stripes = (positions - np.take(self._rounds, laps)) // np.take(self._widths, laps)
        return stripes % self.count == self.index

    def _stripe(self, position: int) -> int:
        lap = bisect_right(self._rounds, position) - 1
        return lap * self.count + (position - self._rounds[lap]) // self._widths[lap]


class _Start(NamedTuple):
    """The oldest piece that is wanted, and how many of its samples are."""

    piece: Any
    samples: int


class Source(ABC):
    """Samples in pieces. Their `search_values` are (rows, 2): as stored, and looking ahead."""

    positions: int

    def __init__(self, value_horizon: float) -> None:
        self._horizon = value_horizon
        self._start: _Start | None = None

    def keep_newest(self, samples: int) -> int:
        """Leave out all but the newest so many. Gives how many more there would be room for."""
        room = samples
        for piece in self._backwards():
            rows = int(self._games(piece)[1].sum())
            self._start, room = _Start(piece, min(rows, room)), room - min(rows, room)
            if not room:
                break
        self.positions = samples - room
        return room

    def samples(self, stripes: Stripes) -> Iterator[Samples]:
        """One loader's share, oldest first. It reads only the pieces that hold some."""
        if self._start:
            # It is shared like any other piece, which it is to a loader that saw a shorter run.
            firsts, sizes = self._games(self._start.piece)
            owned = stripes.has(firsts).repeat(sizes)[sizes.sum() - self._start.samples :]
            for part in self._read(iter([self._start.piece]), stripes):
                yield newest(part, int(owned.sum()))
        pieces = self._forwards(self._start.piece if self._start else None)
        yield from self._read((it for it in pieces if stripes.has_any(*self._span(it))), stripes)
        self._report_faults()

    @abstractmethod
    def _forwards(self, after: Any) -> Iterator[Any]: ...

    @abstractmethod
    def _backwards(self) -> Iterator[Any]: ...

    @abstractmethod
    def _span(self, piece: Any) -> tuple[int, int]:
        """The numbers of its first and its last position."""

    @abstractmethod
    def _games(self, piece: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of its games, or a file's blocks: its first position, and its samples."""

    @abstractmethod
    def _read(self, pieces: Iterator[Any], stripes: Stripes) -> Iterator[Samples]:
        """One loader's share of each piece."""

    @abstractmethod
    def _report_faults(self) -> None: ...


def open_sources(paths: Sequence[Path], horizon: float, scale: float | None) -> list[Source]:
    """Of runs' folders and teacher files, in order. An archive gives one for each of its files."""
    sources: list[Source] = []
    for are_files, group in groupby(paths, _names_a_file):
        if are_files:
            files = open_teacher_files(group, scale)
            read_ahead = min(_READ_AHEAD, _READ_AHEAD_IN_ALL // len(files))
            sources += [_File(file, horizon, read_ahead) for file in files]
        else:
            sources += [_Run(RunFolder.open(path), horizon) for path in group]
    return sources


def _names_a_file(path: Path) -> bool:
    return path.is_file() or bool(path.suffix and not path.is_dir())


def interleaved(
    sources: Sequence[Source], stripes: Sequence[Stripes], in_order: bool
) -> Iterator[Samples]:
    """The sources one after another, or else all at once, each at a pace that fits its size."""
    streams = {each: each.samples(own) for each, own in zip(sources, stripes, strict=True)}
    given = dict.fromkeys(sources, 0.0)
    while streams:
        source = next(iter(streams)) if in_order else min(streams, key=given.__getitem__)
        if (part := next(streams[source], None)) is None:
            del streams[source]
        else:
            given[source] += part.rows / max(1, source.positions)
            yield part


class _Run(Source):
    """It ends where the run did when it was opened, so processes that share it read the same."""

    def __init__(self, run: RunFolder, value_horizon: float) -> None:
        super().__init__(value_horizon)
        self._run, self.positions = run, read_totals(run).positions
        self._end = Cursor(shard := newest_shard(run), shard_size(run, shard) or 0)

    def _forwards(self, after: StoredGameBatch | None) -> Iterator[StoredGameBatch]:
        listed = read_game_batches(self._run, *([after.cursor] if after else []), lazily=True)
        return takewhile(lambda batch: batch.cursor <= self._end, listed)

    def _backwards(self) -> Iterator[StoredGameBatch]:
        return game_batches_backwards(self._run)

    def _span(self, piece: StoredGameBatch) -> tuple[int, int]:
        return piece.totals.positions - piece.positions, piece.totals.positions - 1

    def _games(self, piece: StoredGameBatch) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        columns = piece.loaded().columns
        bounds = np.append(columns.first_plies(), len(columns.full_search))
        samples_before = np.append(0, columns.full_search.cumsum())[bounds]
        return self._span(piece)[0] + bounds[:-1], np.diff(samples_before)

    def _read(self, pieces: Iterator[StoredGameBatch], stripes: Stripes) -> Iterator[Samples]:
        return (self._read_one(piece, stripes) for piece in pieces)

    def _read_one(self, piece: StoredGameBatch, stripes: Stripes) -> Samples:
        columns = piece.loaded().columns
        own = stripes.has(self._span(piece)[0] + columns.first_plies())
        return as_samples(unroll_batches([columns], own, self._horizon), both_values=True)

    def _report_faults(self) -> None:
        """The store's reader logs damage as it meets it."""


class _File(Source):
    """A piece is the number of its first block. A block counts as 64 positions.

    Games of one move make small pieces, so it reads as many as have about `read_ahead` samples.
    """

    def __init__(self, file: TeacherFile, value_horizon: float, read_ahead: int) -> None:
        super().__init__(value_horizon)
        self._file, self.positions = file, file.plies
        self._pieces_at_once = max(1, read_ahead * file.blocks // (file.plies * _PIECE_BLOCKS))

    def _forwards(self, after: int | None) -> Iterator[int]:
        first = 0 if after is None else after + _PIECE_BLOCKS
        return iter(range(first, self._file.blocks, _PIECE_BLOCKS))

    def _backwards(self) -> Iterator[int]:
        return reversed(range(0, self._file.blocks, _PIECE_BLOCKS))

    def _span(self, piece: int) -> tuple[int, int]:
        return piece * BLOCK_RECORDS, (piece + _PIECE_BLOCKS - 1) * BLOCK_RECORDS

    def _games(self, piece: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        _, owners = self._file.read_by_block(blocks := self._blocks([piece]), 0, both_values=False)
        return blocks * BLOCK_RECORDS, np.bincount(owners - piece, minlength=len(blocks))

    def _read(self, pieces: Iterator[int], stripes: Stripes) -> Iterator[Samples]:
        while group := list(islice(pieces, self._pieces_at_once)):
            parts = self._read_at_once(group, stripes)
            while parts:  # so that a waiting file holds nothing that it has given
                yield parts.pop(0)

    def _read_at_once(self, pieces: list[int], stripes: Stripes) -> list[Samples]:
        blocks = self._blocks(pieces)
        own = blocks[stripes.has(blocks * BLOCK_RECORDS)]
        samples, owners = self._file.read_by_block(own, self._horizon, both_values=True)
        bounds = [*np.searchsorted(owners, pieces).tolist(), samples.rows]
        return [cut(samples, start, end) for start, end in pairwise(bounds)]

    def _report_faults(self) -> None:
        self._file.report_faults()

    def _blocks(self, pieces: list[int]) -> NDArray[np.int64]:
        blocks = np.add.outer(pieces, np.arange(_PIECE_BLOCKS)).ravel()
        return blocks[blocks < self._file.blocks]
