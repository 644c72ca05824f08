"""The search alone: real self-play, with a stand-in network on the search's own thread."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from generator.evaluators.standin import StandIn
from generator.search.forest import Forest
from generator.selfplay.slots import Table
from generator.selfplay.starts import GameStarter
from kifumill_core.config import Config
from kifumill_core.records.game import Opening

_WARM_UP_SHARE = 0.1


class SearchResult(msgspec.Struct):
    algorithm: str
    simulations: int
    threads: int
    evals_per_second: float
    """Leaves sent to the network. One thread: by process CPU time. More: by wall time."""
    evals_per_cpu_second: float
    evals_per_wall_second: float
    cache_hit_rate: float
    moves_per_leaf: float


def _play(table: Table, until: float) -> tuple[int, int]:
    """Gives the leaves evaluated and their legal moves."""
    network, leaves, moves = StandIn(), 0, 0
    while time.perf_counter() < until:
        for group in table.groups:
            table.step(group)
            network.evaluate(group.leaves, group.rows)
            leaves += group.rows
            moves += int(group.leaves.offsets[group.rows])
    return leaves, moves


def bench_search(
    config: Config, openings: Sequence[Opening], threads: int, seconds: float, groups: int = 1
) -> SearchResult:
    """Each thread plays `groups` groups of `worker.batch_size` games."""
    search, selfplay, worker = config.search, config.selfplay, config.worker
    starter, tables = GameStarter(search, selfplay, "bench", 0, openings), []
    for _ in range(threads):
        forest = Forest(groups * worker.batch_size, search, selfplay, worker.cache_mb << 20)
        tables.append(Table(forest, groups, starter, lambda game: None))
        for seat in range(groups * worker.batch_size):
            tables[-1].fill(seat)
        for group in tables[-1].groups:  # loads the kernels
            tables[-1].step(group)
            StandIn().evaluate(group.leaves, group.rows)

    def cache_hits() -> int:
        return sum(table.forest.cache_hits for table in tables)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_play, tables, [time.perf_counter() + _WARM_UP_SHARE * seconds] * threads))
        hits, cpu, wall = cache_hits(), time.process_time(), time.perf_counter()
        counts = list(pool.map(_play, tables, [wall + seconds] * threads))
        hits, cpu, wall = cache_hits() - hits, time.process_time() - cpu, time.perf_counter() - wall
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
    )


def search_rate(config: Config, seconds: float) -> float:
    """Leaves a second that one thread gives under this config."""
    return bench_search(config, (), 1, seconds).evals_per_second
