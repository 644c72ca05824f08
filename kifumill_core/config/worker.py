"""How a worker uses its machine. Each worker has its own."""

from typing import Annotated

from kifumill_core.config.section import Section, doc


class WorkerSettings(Section, frozen=True, kw_only=True):
    threads: Annotated[int, doc("Search threads.", ge=1, le=1024)] = 1
    batch_size: Annotated[int, doc("Positions in a network batch.", ge=1, le=16384)] = 16
    games: Annotated[
        int, doc("Games in play at once. 0: enough to keep batches full.", ge=0, le=262_144)
    ] = 0
    cache_mb: Annotated[
        int, doc("Evaluation cache, shared out among the threads. 0: none.", ge=0, le=262_144)
    ] = 64
    save_seconds: Annotated[
        float, doc("Time between saves of the unfinished games.", gt=0, le=86_400)
    ] = 120.0
