"""Bringing the ledger into line with the shards, after a repair or a write-off."""

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.ledger import Ledger
from kifumill_core.store.log import ShardLog
from kifumill_core.store.shards import list_frames, list_shards, shard_path


def reopen_lost_game_batches(run: RunFolder) -> int:
    """Count as missing the delivered batches that are gone, so that a copy is stored if it comes.

    Returns how many there were. It reads every frame's header, without the write lock.
    """
    log, found = ShardLog(run, StorageSettings()), Ledger()
    imports: set[bytes] = set()
    kept_games = 0
    with log.transaction():
        believed = Ledger.decode(log.ledger.encode())
    for number in list_shards(run):
        for frame in list_frames(run, number):
            found.apply(frame.header)
            kept_games += frame.header.games
            if frame.header.kind == Kind.IMPORTED:
                imports.add(frame.header.source)
    has_all_shards = shard_path(run, 0).exists()
    # A key with no frame left may be an import's, whose mark is a size or a scale. A stream's mark
    # counts batches, and each was missing already, was rejected, or held a game that is now gone.
    most_batches = believed.games - kept_games
    most_batches += believed.missing_batches + believed.rejected_batches
    lost = [
        (stream, sequence)
        for stream, mark in believed.marks.items()
        if stream not in imports and (stream in found.marks or mark <= most_batches)
        for first, last in (*found.gaps.get(stream, ()), (found.mark(stream) + 1, mark))
        if has_all_shards or first > 1  # a stream's start may have gone by retention
        for sequence in range(first, min(last, mark) + 1)
        if not believed.is_missing(stream, sequence)
    ]
    with log.transaction():
        for stream, sequence in lost:
            log.add(Kind.MISSING, source=stream, sequence=sequence)
    return len(lost)
