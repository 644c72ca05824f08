"""Some of a run's games, at a cost that is bounded however long the run has been."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Frame
from kifumill_core.store.reader import Cursor, read_game_batches
from kifumill_core.store.shards import list_shards, newest_shard, scan_shard, shard_path

_RECENT_SHARDS = 64
_SPREAD_SHARDS = 12
_SPREAD_PLACES = 200

Item = TypeVar("Item")


class _Place(NamedTuple):
    cursor: Cursor
    """Just before a batch."""
    games: int


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced, with the first and the last among them."""
    indices = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[index] for index in indices.tolist()]


def recent_games(run: RunFolder, count: int) -> list[Game]:
    """The latest games, newest first."""
    newest = newest_shard(run)
    shards = range(newest, max(-1, newest - _RECENT_SHARDS), -1)
    places = (place for shard in shards for place in reversed(_places(run, shard)))
    return list(islice((game for place in places for game in reversed(_games(run, place))), count))


def spread_games(run: RunFolder, count: int) -> Iterator[Game]:
    """Every game of a small run, or else at most `count`, in short stretches from start to end."""
    shards = list_shards(run)
    if len(shards) > _SPREAD_SHARDS and _stored(run, shards, count) > count:
        shards = evenly(shards, _SPREAD_SHARDS)
    places = [place for shard in shards for place in _places(run, shard)]
    starts = np.cumsum([0, *(place.games for place in places)])
    chosen = defaultdict(list)
    for index in _stretches(int(starts[-1]), count):
        batch = int(np.searchsorted(starts, index, side="right")) - 1
        chosen[batch].append(index - starts[batch])
    for batch, indices in chosen.items():
        games = _games(run, places[batch])
        yield from (games[index] for index in indices if index < len(games))


def _stored(run: RunFolder, shards: Sequence[int], enough: int) -> int:
    """The games in these shards. Counting stops beyond `enough`."""
    games = 0
    for shard in shards:
        if (games := games + sum(place.games for place in _places(run, shard))) > enough:
            break
    return games


def _stretches(total: int, count: int) -> Sequence[int]:
    if total <= count:
        return range(total)
    length = -(-count // _SPREAD_PLACES)
    starts = evenly(range(0, total - length + 1, length), count // length)
    return [start + offset for start in starts for offset in range(length)]


def _places(run: RunFolder, shard: int) -> list[_Place]:
    return [
        _Place(Cursor(shard, found.start), found.header.games)
        for found in scan_shard(shard_path(run, shard), batches=False)
        if isinstance(found, Frame) and found.header.games
    ]


def _games(run: RunFolder, place: _Place) -> list[Game]:
    """No games, if the batch is damaged or has just been deleted."""
    batch = next(read_game_batches(run, place.cursor), None)
    if batch is None or Cursor(batch.cursor.shard, batch.frame.start) != place.cursor:
        return []
    return batch.games
