"""The room that a run's games take, and the room that is left."""

import shutil
from bisect import bisect_left

import msgspec
from rich.filesize import decimal

from kifumill_core.run.folder import RunFolder
from kifumill_core.store.shards import newest_shard, shard_path, shard_size

_MEASURED_SHARDS = 32


class DiskUse(msgspec.Struct, frozen=True):
    """In bytes."""

    game_bytes: int
    """Exact for the newest shards. Older ones are taken to be as large as those."""
    free_bytes: int

    def __str__(self) -> str:
        return f"{decimal(self.game_bytes)} of games, {decimal(self.free_bytes)} free"


def read_disk_use(run: RunFolder) -> DiskUse:
    """It looks at a few shards only, however many there are."""
    numbers = range(newest_shard(run) + 1)
    # Retention deletes the oldest first, so the first that is kept can be found without a listing.
    kept = numbers[bisect_left(numbers, True, key=lambda each: shard_path(run, each).exists()) :]
    measured = (shard_size(run, number) for number in kept[-_MEASURED_SHARDS:])
    sizes = [size for size in measured if size is not None]
    older = len(kept[:-_MEASURED_SHARDS]) * sum(sizes[:-1]) // max(1, len(sizes) - 1)
    return DiskUse(sum(sizes) + older, shutil.disk_usage(run.path).free)
