"""Runs and teacher files as one loader's share of their samples, for `kifumill.batches`.

A source's positions are numbered in order, and cut into stripes that the loaders take in turn. A
game belongs to the stripe of its first position. So a loader tells from a batch's header whether
any of it is its own, and loaders agree on the shares even while a run grows.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kifumill_core.replay.samples import Samples, game_samples, take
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
            rows = self._count(piece)
            self._start, room = _Start(piece, min(rows, room)), room - min(rows, room)
            if not room:
                break
        self.positions = samples - room
        return room

    def samples(self, stripes: Stripes) -> Iterator[Samples]:
        """One loader's share, oldest first. It reads only the pieces that hold some."""
        if self._start:
            whole = self._read(self._start.piece, Stripes(0, 1, None))
            rows = np.arange(whole.rows - self._start.samples, whole.rows)
            yield take(whole, rows[rows % stripes.count == stripes.index])
        for piece in self._forwards(self._start.piece if self._start else None):
            if stripes.has_any(*self._span(piece)):
                yield self._read(piece, stripes)

    @abstractmethod
    def _forwards(self, after: Any) -> Iterator[Any]: ...

    @abstractmethod
    def _backwards(self) -> Iterator[Any]: ...

    @abstractmethod
    def _span(self, piece: Any) -> tuple[int, int]:
        """The numbers of its first and its last position."""

    @abstractmethod
    def _count(self, piece: Any) -> int: ...

    @abstractmethod
    def _read(self, piece: Any, stripes: Stripes) -> Samples: ...


def open_sources(paths: Sequence[Path], horizon: float, scale: float | None) -> list[Source]:
    """Of runs' folders and teacher files, in order. An archive gives one for each of its files."""
    sources: list[Source] = []
    for are_files, group in groupby(paths, _names_a_file):
        if are_files:
            sources += [_File(file, horizon) for file in open_teacher_files(group, scale)]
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

    def _count(self, piece: StoredGameBatch) -> int:
        return sum(int(np.count_nonzero(game.full_search)) for game in piece.loaded().games)

    def _read(self, piece: StoredGameBatch, stripes: Stripes) -> Samples:
        games = piece.loaded().games
        firsts = accumulate(map(len, games), initial=self._span(piece)[0])
        own = [game for game, at in zip(games, firsts, strict=False) if stripes.has_any(at, at)]
        return _with_both_values(game_samples(own), game_samples(own, self._horizon))


class _File(Source):
    """A piece is the number of its first block. A block counts as 64 positions."""

    def __init__(self, file: TeacherFile, value_horizon: float) -> None:
        super().__init__(value_horizon)
        self._file, self.positions = file, file.plies

    def _forwards(self, after: int | None) -> Iterator[int]:
        yield from range(
            0 if after is None else after + _PIECE_BLOCKS, self._file.blocks, _PIECE_BLOCKS
        )
        self._file.report_faults()

    def _backwards(self) -> Iterator[int]:
        return reversed(range(0, self._file.blocks, _PIECE_BLOCKS))

    def _span(self, piece: int) -> tuple[int, int]:
        return piece * BLOCK_RECORDS, (piece + _PIECE_BLOCKS - 1) * BLOCK_RECORDS

    def _count(self, piece: int) -> int:
        return self._file.read(np.array(self._blocks(piece))).rows

    def _read(self, piece: int, stripes: Stripes) -> Samples:
        own = [n for n in self._blocks(piece) if stripes.has_any(*[n * BLOCK_RECORDS] * 2)]
        return _with_both_values(*self._file.read_twice(np.array(own, np.int64), self._horizon))

    def _blocks(self, piece: int) -> range:
        return range(piece, min(piece + _PIECE_BLOCKS, self._file.blocks))


def _with_both_values(stored: Samples, ahead: Samples) -> Samples:
    values = np.column_stack([stored.search_values, ahead.search_values])
    return stored._replace(search_values=values)
