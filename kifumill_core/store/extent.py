"""How far the log once reached, kept outside the shards so that a cut or a clearing shows.

No place in the log is ever used twice: a writer that finds the log short records the loss and goes
on beyond the old end. Only the holder of the write lock writes these files. An end that is out of
date, or gone, lies behind the true one, and so raises no false alarm.
"""

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.store.shards import newest_shard, shard_size
from kifumill_core.system.versioned_json import read_stored, write_stored

EXTENT_FORMAT = 1

Place = tuple[int, int]
"""A shard's number, and an offset in it."""


class End(msgspec.Struct, frozen=True):
    """RUN/extent/end.json: where the log ended after the last write, and its games by then."""

    format: int
    shard: int
    offset: int
    last_frame: int
    """Where the shard's last frame starts."""
    games: int
    first_shard: int
    """Those before it were deleted on purpose."""
    live_in: int = 0
    """The run's `inode` while a collector writes, and otherwise 0.

    A copy of a live run may have older shards than its end.json. That must not count as a cut.
    """


class Loss(msgspec.Struct, frozen=True):
    """A stretch of the log that is gone."""

    start: Place
    end: Place
    games: int
    """0 if it is not known."""
    torn: bool = False
    """Only the end of the last frame went, as when a disk claims an fsync that it has not done."""
    written_off: bool = False


class _Losses(msgspec.Struct):
    format: int
    losses: list[Loss] = []


def inode(run: RunFolder) -> int:
    """Tells a run folder from a copy of it."""
    return (run.path / "run.json").stat().st_ino


def read_end(run: RunFolder) -> End | None:
    """None too if the file is damaged, as a power cut may leave it."""
    return read_stored(run.extent / "end.json", End, EXTENT_FORMAT)


def write_end(run: RunFolder, end: End) -> None:
    """Record where the log ends now."""
    run.extent.mkdir(exist_ok=True)
    write_stored(run.extent / "end.json", end, durable=False)


def is_cut(run: RunFolder, end: End) -> bool:
    """Whether the log now stops short of `end`."""
    size = shard_size(run, end.shard)
    if (size is not None and size >= end.offset) or newest_shard(run) > end.shard:
        return False
    return (end.shard, end.offset) != (0, 0) and end.live_in in (0, inode(run))


def cut_loss(run: RunFolder, end: End, games_left: int) -> Loss:
    """What a log that `is_cut` has lost."""
    newest = newest_shard(run)
    start = newest, shard_size(run, newest) or 0
    torn = start > (end.shard, end.last_frame)
    return Loss(start, (end.shard, end.offset), max(0, end.games - games_left), torn)


def read_losses(run: RunFolder) -> list[Loss]:
    """Those that writers and `verify` have recorded."""
    path = run.extent / "losses.json"
    record = read_stored(path, _Losses, EXTENT_FORMAT, "restore or delete it")
    return record.losses if record else []


def record_loss(run: RunFolder, loss: Loss) -> None:
    """Add a loss, in place of any that ends at the same place."""
    losses = [each for each in read_losses(run) if each.end != loss.end]
    run.extent.mkdir(exist_ok=True)
    record = _Losses(EXTENT_FORMAT, [*losses, loss])
    write_stored(run.extent / "losses.json", record)
