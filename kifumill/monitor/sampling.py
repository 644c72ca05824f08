"""Some of a run's games, at a cost that is bounded however long the run has been."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import TypeVar

import numpy as np

from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import Cursor, StoredGameBatch
from kifumill_core.store.shards import (
    list_frames,
    list_shards,
    newest_shard,
    shard_path,
)

_RECENT_SHARDS = 64
_SPREAD_SHARDS = 12
_SPREAD_PLACES = 200

Item = TypeVar("Item")


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced, with the first and the last among them."""
    indices = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[index] for index in indices.tolist()]


def recent_games(run: RunFolder, count: int) -> list[Game]:
    """The latest games, newest first."""
    newest = newest_shard(run)
    shards = range(newest, max(-1, newest - _RECENT_SHARDS), -1)
    batches = (batch.loaded() for shard in shards for batch in reversed(_batches(run, shard)))
    return list(islice((game for batch in batches for game in reversed(batch.games)), count))


def spread_games(run: RunFolder, count: int) -> Iterator[Game]:
    """Every game of a small run, or else at most `count`, in short stretches from start to end."""
    shards = list_shards(run)
    if len(shards) > _SPREAD_SHARDS and _hold_more(run, shards, count):
        shards = evenly(shards, _SPREAD_SHARDS)
    batches = [batch for shard in shards for batch in _batches(run, shard)]
    starts = np.cumsum([0, *(batch.game_count for batch in batches)])
    chosen = defaultdict(list)
    for index in _stretches(int(starts[-1]), count):
        batch = int(np.searchsorted(starts, index, side="right")) - 1
        chosen[batch].append(index - starts[batch])
    for batch, indices in chosen.items():
        games = batches[batch].loaded().games
        yield from (games[index] for index in indices if index < len(games))


def _hold_more(run: RunFolder, shards: Sequence[int], games: int) -> bool:
    """Whether the shards hold over this many games. It reads no more of them than it must."""
    counts = (batch.game_count for shard in shards for batch in _batches(run, shard))
    return any(total > games for total in accumulate(counts))


def _stretches(total: int, count: int) -> Sequence[int]:
    if total <= count:
        return range(total)
    length = -(-count // _SPREAD_PLACES)
    starts = evenly(range(0, total - length + 1, length), count // length)
    return [start + offset for start in starts for offset in range(length)]


def _batches(run: RunFolder, shard: int) -> list[StoredGameBatch]:
    """A shard's game batches, by their headers alone. Each has its games once it is `loaded`."""
    path, frames = shard_path(run, shard), list_frames(run, shard)
    with_games = (frame for frame in frames if frame.header.games)
    return [StoredGameBatch(Cursor(shard, frame.end), path, frame) for frame in with_games]
