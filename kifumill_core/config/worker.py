"""How a worker uses its machine. Each worker has its own."""

from typing import Annotated, Self

from msgspec.structs import replace

from kifumill_core.config.section import Section, doc
from kifumill_core.system.cores import usable_cores

_MOST_THREADS = 16
"""Beyond this, the threads' groups of games are so small that they queue for the GIL."""


class WorkerSettings(Section, frozen=True, kw_only=True):
    """`[worker]`: one worker's threads, batches and memory."""

    threads: Annotated[
        int, doc("Search threads. 0: enough to feed the GPU, and one on the CPU.", ge=0, le=1024)
    ] = 0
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

    def at_most(self, gpu: int, cores: int | None = None) -> Self:
        """With as many threads as it may come to have. One of its `cores` feeds the GPU."""
        spare = min(_MOST_THREADS, (cores or usable_cores()) - 1) if gpu >= 0 else 1
        return replace(self, threads=self.threads or max(1, spare))
