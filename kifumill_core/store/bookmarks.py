"""Resuming from a saved cursor, although the shards may have changed since it was saved."""

from typing import NamedTuple

from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Frame
from kifumill_core.store.reader import Cursor, Seal, known_losses, read_game_batches, seal_of
from kifumill_core.store.shards import list_frames, list_shards, scan_shard, shard_path, shard_size

_START = Cursor()


class Resumption(NamedTuple):
    """Where a reader goes on."""

    cursor: Cursor
    """Every game that is kept and has not been read lies after this."""
    warning: str = ""
    """What became of the shards, if games were lost or will be read again."""


def resume(run: RunFolder, cursor: Cursor, seal: Seal | None = None) -> Resumption:
    """`cursor` and `seal` are those of the last batch that was read. In doubt, it starts over."""
    if cursor == _START:
        return Resumption(cursor)
    place = cursor.shard, cursor.offset
    losses = [loss for loss in known_losses(run) if place <= loss.end]
    warning = ""
    if losses:
        games = sum(loss.games for loss in losses)
        read = "all" if losses[-1].end == place else "not all"
        warning = f"the shards were cut or cleared: {games:,} games are gone, {read} of them read"
    if any(loss.start < place for loss in losses) or _still_ends_at(run, cursor, seal):
        return Resumption(cursor, warning)
    if cursor.shard < min(list_shards(run), default=0):
        return _after_retention(run, cursor, seal, warning)
    return _start_over()


def _still_ends_at(run: RunFolder, cursor: Cursor, seal: Seal | None) -> bool:
    if (shard_size(run, cursor.shard) or 0) < cursor.offset:
        return False
    for found in list_frames(run, cursor.shard):
        if found.start < cursor.offset <= found.end:
            whole = next(scan_shard(shard_path(run, cursor.shard), found.start), None)
            is_another = seal and isinstance(whole, Frame) and seal_of(whole) != seal
            return found.end == cursor.offset and not is_another
    return True  # its batch is damaged or was set aside, and neither changes any offset


def _after_retention(run: RunFolder, cursor: Cursor, seal: Seal | None, warning: str) -> Resumption:
    if seal is None:
        return Resumption(cursor, "old shards were deleted, perhaps with games that were not read")
    oldest = next(read_game_batches(run), None)
    passed = oldest.totals.games - oldest.game_count - seal.games if oldest else 0
    if passed < 0:
        return _start_over()
    if passed:
        warning = f"{passed:,} games were deleted before they were read: raise storage.keep_gb"
    return Resumption(cursor, warning)


def _start_over() -> Resumption:
    return Resumption(_START, "the shards were cut, cleared or replaced: all games are read again")
