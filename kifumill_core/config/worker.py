"""How a worker uses its machine. Each worker has its own."""

from typing import Annotated

from kifumill_core.config.section import Section, doc


class WorkerSettings(Section, frozen=True, kw_only=True):
    """`[worker]`: one worker's threads, batches and memory."""

    threads: Annotated[int, doc("Search threads.", ge=1, le=1024)] = 1
    batch_size: Annotated[int, doc("Positions in a network batch.", ge=1, le=16384)] = 32
    games: Annotated[
        int, doc("Games in play at once. 0: enough to keep batches full.", ge=0, le=262_144)
    ] = 0
    cache_mb: Annotated[
        int, doc("Evaluation cache, shared out among the threads. 0: none.", ge=0, le=262_144)
    ] = 64
    save_seconds: Annotated[
        float, doc("Time between saves of the unfinished games.", gt=0, le=86_400)
    ] = 120.0
    opponent_processes: Annotated[
        int, doc("Copies of each of `selfplay.opponent` that run at once.", ge=1, le=256)
    ] = 1
    opponent_games: Annotated[
        int, doc("Most games in play for each of those processes.", ge=1, le=4096)
    ] = 64
    opponent_move_seconds: Annotated[
        float, doc("An opponent that takes longer over a move has hung.", gt=0, le=86_400)
    ] = 60.0
    allow_ladder: Annotated[
        bool, doc("Play a rung of the ladder that only the trainer names as an opponent.")
    ] = True
