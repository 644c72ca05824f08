"""The search alone: real self-play, with a stand-in network on the search's own thread."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStarter
from generator.selfplay.timed_play import TimedPlay, thread_rate
from kifumill.bench.timing import stopwatch
from kifumill_core.config import Config
from kifumill_core.records.game import Opening

_WARM_UP_SHARE = 0.1


class SearchResult(msgspec.Struct):
    """The speed of self-play with the stand-in network."""

    algorithm: str
    simulations: int
    threads: int
    evals_per_second: float
    """Leaves sent to the network. One thread: by process CPU time. More: by wall time."""
    evals_per_cpu_second: float
    evals_per_wall_second: float
    cache_hit_rate: float
    moves_per_leaf: float
    positions_per_second: float
    """Moves played, by the same clock as `evals_per_second`."""


def bench_search(
    config: Config,
    openings: Sequence[Opening],
    threads: int,
    seconds: float,
    groups: int = 1,
    warm_steps: int = 0,
) -> SearchResult:
    """Each thread plays `groups` groups of `worker.batch_size` games.

    Each group takes `warm_steps` more steps before the clock starts.
    """
    search, selfplay, worker = config.search, config.selfplay, config.worker
    starter = GameStarter(search, selfplay, "bench", 0, openings)
    slots, clients = groups * worker.batch_size, []
    for _ in range(threads):
        games = GameSlots(
            *(slots, groups, search, selfplay, worker.cache_mb << 20),
            next_start=starter.next_start,
            on_game=starter.note_finished,
        )
        clients.append(TimedPlay(games))
        for _ in range(1 + warm_steps):  # the first loads the kernels
            clients[-1].play(0.0)

    def cache_hits() -> int:
        return sum(client.games.forest.cache_hits for client in clients)

    def positions() -> int:
        return sum(client.games.moves_played for client in clients)

    with ThreadPoolExecutor(threads) as pool:
        warm = time.perf_counter() + _WARM_UP_SHARE * seconds
        list(pool.map(TimedPlay.play, clients, [warm] * threads))
        played, hits, elapsed = positions(), cache_hits(), stopwatch()
        counts = list(pool.map(TimedPlay.play, clients, [time.perf_counter() + seconds] * threads))
        (wall, cpu), hits = elapsed(), cache_hits() - hits
    leaves, moves = map(sum, zip(*counts, strict=True))
    return SearchResult(
        search.algorithm,
        search.simulations,
        threads,
        evals_per_second=leaves / (cpu if threads == 1 else wall),
        evals_per_cpu_second=leaves / cpu,
        evals_per_wall_second=leaves / wall,
        cache_hit_rate=hits / max(1, hits + leaves),
        moves_per_leaf=moves / max(1, leaves),
        positions_per_second=(positions() - played) / (cpu if threads == 1 else wall),
    )


def search_rate(config: Config, seconds: float) -> float:
    """Leaves a second that one thread gives under this config."""
    return thread_rate(config.search, config.selfplay, config.worker.batch_size, seconds)
