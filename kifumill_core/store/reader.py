"""Reading a run's games. Readers take no lock, and may run while games are being added."""

import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec

from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import GameBatchError, decode_game_columns
from kifumill_core.records.game_columns import NO_GAMES, GameColumns
from kifumill_core.run.folder import RunFolder
from kifumill_core.store import extent
from kifumill_core.store.frames import Damage, Frame
from kifumill_core.store.rescaling import logit_factor
from kifumill_core.store.shards import list_shards, newest_shard, scan_shard, shard_path, shard_size

log = logging.getLogger(__name__)


class Cursor(msgspec.Struct, frozen=True, order=True):
    """A place between two batches. It stays valid through restarts, repairs and retention.

    One that was put by goes through `bookmarks.resume`, which says what was lost meanwhile.
    """

    shard: int = 0
    offset: int = 0


class Totals(msgspec.Struct, frozen=True):
    """Positions are all plies, whether or not they can be trained on."""

    games: int = 0
    positions: int = 0


class Seal(msgspec.Struct, frozen=True):
    """Tells a batch from another that has come to lie in its place."""

    games: int
    """Of the run, up to and including the batch."""
    checksum: int


_START = Cursor()


@dataclass(frozen=True)
class StoredGameBatch:
    """A game batch as it lies in a shard."""

    cursor: Cursor
    """Just after this batch."""
    path: Path
    frame: Frame

    @cached_property
    def columns(self) -> GameColumns:
        """Decoded when first asked for. Damage is logged, and gives no games."""
        factor = logit_factor(self.path.parent, self.frame.header)
        try:
            return decode_game_columns(self.frame.batch, factor) if self.frame.batch else NO_GAMES
        except GameBatchError as error:
            _report_damage(self.path, self.frame.start, str(error))
            return NO_GAMES

    @cached_property
    def games(self) -> list[Game]:
        return self.columns.games()

    @property
    def game_count(self) -> int:
        return self.frame.header.games

    @property
    def positions(self) -> int:
        return self.frame.header.positions

    @property
    def totals(self) -> Totals:
        """Of the run, up to and including this batch."""
        return _totals_after(self.frame)

    @property
    def seal(self) -> Seal:
        return seal_of(self.frame)

    def loaded(self) -> "StoredGameBatch":
        """A copy of a listed batch, with its bytes. If it is gone or damaged, it has no games."""
        found = next(scan_shard(self.path, self.frame.start), None)
        if isinstance(found, Damage):
            _report_damage(self.path, found.start, found.reason)
        if isinstance(found, Frame) and found.header == self.frame.header:
            return replace(self, frame=found)
        return replace(self)

    def is_still_stored(self) -> bool:
        """Whether the shard still holds these bytes in this place."""
        return next(scan_shard(self.path, self.frame.start), None) == self.frame


def read_games(run: str | os.PathLike[str] | RunFolder) -> Iterator[Game]:
    """A run's games in the order that they were stored. Damage is logged and skipped."""
    folder = run if isinstance(run, RunFolder) else RunFolder.open(run)
    return (game for batch in read_game_batches(folder) for game in batch.games)


def read_game_batches(
    run: RunFolder, cursor: Cursor = _START, *, lazily: bool = False
) -> Iterator[StoredGameBatch]:
    """The batches after `cursor`, up to the present end of the run.

    `lazily` lists them by their headers alone: each must be `loaded` before it has games.
    """
    newest = newest_shard(run)
    numbers: Sequence[int] = range(cursor.shard, newest + 1)
    if not shard_path(run, cursor.shard).exists():
        numbers = [number for number in list_shards(run) if cursor.shard <= number <= newest]
    for number in numbers:
        path = shard_path(run, number)
        if not path.exists():
            _report_damage(path, 0, "the file is missing")
        start = cursor.offset if number == cursor.shard else 0
        for found in scan_shard(path, start, batches=not lazily):
            if isinstance(found, Damage):
                if not (found.cut_short and number == newest):
                    _report_damage(path, found.start, found.reason)
            elif found.header.games:
                yield StoredGameBatch(Cursor(number, found.end), path, found)


def game_batches_backwards(run: RunFolder) -> Iterator[StoredGameBatch]:
    """From the newest to the oldest, listed as by `read_game_batches(lazily=True)`."""
    for number, frame in _frames_backwards(run):
        if frame.header.games:
            yield StoredGameBatch(Cursor(number, frame.end), shard_path(run, number), frame)


def read_totals(run: RunFolder) -> Totals:
    """All that the run has ever stored, deleted shards included."""
    end = extent.read_end(run)
    if end and end.shard == newest_shard(run):  # a few headers, however long the shard is
        found = scan_shard(shard_path(run, end.shard), end.last_frame, batches=False)
        if frames := [each for each in found if isinstance(each, Frame)]:
            return _totals_after(frames[-1])
    for _, frame in _frames_backwards(run):
        return _totals_after(frame)
    return Totals()


def known_losses(run: RunFolder) -> list[extent.Loss]:
    """What was cut from the log and not restored, whether or not a writer has come upon it."""
    end = extent.read_end(run)
    losses = {
        loss.end: loss
        for loss in extent.read_losses(run)
        if loss.torn or (shard_size(run, loss.end[0]) or -1) < loss.end[1]
    }
    if end and extent.is_cut(run, end):
        loss = extent.cut_loss(run, end, read_totals(run).games)
        losses.setdefault(loss.end, loss)
    return sorted(losses.values(), key=lambda loss: loss.end)


def seal_of(frame: Frame) -> Seal:
    """What a bookmark keeps of the last frame that was read."""
    return Seal(frame.header.total_games, zlib.crc32(frame.batch))


def cursor_before(run: RunFolder, positions: int) -> Cursor:
    """The latest cursor that has `positions` positions after it, or all that the run has kept."""
    for number, frame in _frames_backwards(run):
        if positions <= 0:
            return Cursor(number, frame.end)
        positions -= frame.header.positions
    return _START


def _frames_backwards(run: RunFolder) -> Iterator[tuple[int, Frame]]:
    """Headers only, with their shards' numbers."""
    for number in range(newest_shard(run), -1, -1):
        found = list(scan_shard(shard_path(run, number), batches=False))
        yield from ((number, each) for each in reversed(found) if isinstance(each, Frame))


def _totals_after(frame: Frame) -> Totals:
    return Totals(frame.header.total_games, frame.header.total_positions)


@lru_cache(maxsize=1024)  # once, however often a reader polls
def _report_damage(path: Path, offset: int, reason: str) -> None:
    log.warning("%s: skipped damage at offset %d: %s; run `kifumill verify`", path, offset, reason)
