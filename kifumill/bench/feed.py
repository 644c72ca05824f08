"""Whether the worker keeps its device busy: against a simulated device, and a real CPU network."""

import copy
import functools
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from generator.delivery.spool import Spool
from generator.evaluators.interface import Evaluator
from generator.evaluators.model_loader import ModelLoader
from generator.evaluators.registry import open_evaluator
from generator.matches.opponent_choice import own_opponents
from generator.matches.opponent_pool import OpponentPool
from generator.selfplay.loop import SelfPlay, games_at_once
from kifumill.bench.search import bench_search
from kifumill.bench.simulated_device import OnSimulatedDevice, SimulatedDevice
from kifumill.bench.timing import calls_per_second
from kifumill_core.config import Config
from kifumill_core.network.initial import random_model
from kifumill_core.records.game import Opening
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.errors import KifumillError

WORKER_ROUNDS = 21
"""Many short turns, since a shared machine's speed drifts from one second to the next."""
DEVICE_SHARE = 0.6
"""The simulated device's rate, as a share of the search's."""
_POLL_SECONDS = 0.1
_WARM_STEPS = 80
"""Leaves of each game before the clock starts. Games that begin together all ask df-pn at once."""


class FeedResult(msgspec.Struct):
    """How full a worker kept a simulated device while models were swapped."""

    search_evals_per_second: float
    evals_per_second: float
    device_busy: float
    """The compute's working time over wall time, so a late wake-up counts as idle."""
    batch_fill: float
    model_swaps: int
    longest_pause_ms: float
    """The longest that the compute stood idle."""
    models: str
    """What each swap loaded."""
    opponent_moves: int = 0
    """Moves that the engines of `selfplay.opponent` made meanwhile."""


class WorkerResult(msgspec.Struct):
    """A whole worker's speed against that of its bare evaluator."""

    evaluator: str
    evals_per_second: float
    bare_evals_per_second: float
    ratio: float
    """The median of the rounds' ratios."""
    positions_per_second: float
    games_spooled: int


class _Sampled(Evaluator):
    """Passes batches on, and keeps a copy of one when asked."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.description = evaluator, evaluator.description
        self.sample: tuple[Leaves, int] | None = None

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self.sample = self.sample or (copy.deepcopy(leaves), rows)
        self._evaluator.evaluate(leaves, rows)


@contextmanager
def _spooling_play(
    config: Config, evaluator: Evaluator, openings: Sequence[Opening]
) -> Iterator[SelfPlay]:
    with (
        tempfile.TemporaryDirectory(prefix="kifumill-bench-") as folder,
        Spool(Path(folder, "spool"), "0" * 32, config.delivery) as spool,
        closing(OpponentPool(own_opponents(config.selfplay), config.worker)) as opponents,
    ):
        opponents.require_started(threading.Event())
        settings = config.search, config.selfplay, config.worker
        play = SelfPlay(
            *settings,
            evaluator,
            0,
            name="bench",
            seed=0,
            on_game=spool.add,
            openings=openings,
            opponents=opponents,
        )
        play.start()
        try:
            yield play
        finally:
            play.stop()


def bench_feed(config: Config, openings: Sequence[Opening], seconds: float) -> FeedResult:
    """Models of the config's network load one after another, as a worker in play loads them.

    It runs for `seconds`, and on until the model that is then loading is in use.
    """
    worker, models = config.worker, [random_model(config.network, seed) for seed in range(2)]
    load = functools.partial(
        open_evaluator, settings=config.evaluator, gpu=-1, batch_size=worker.batch_size
    )
    first, loader = load(models[0]), ModelLoader(functools.partial(load, beside_play=True))
    loaded = f"{config.network.blocks}x{config.network.channels}, {first.description}"
    worker = worker.at_most(gpu=-1)
    groups = max(1, games_at_once(worker) // worker.threads // worker.batch_size)
    search = bench_search(config, openings, worker.threads, seconds / 2, groups, _WARM_STEPS)
    rate = search.evals_per_second
    device = SimulatedDevice(worker.batch_size / (DEVICE_SHARE * rate))
    with _spooling_play(config, OnSimulatedDevice(device, first), openings) as play:
        del first
        play.wait(seconds / 10)
        while play.stats().evaluations < _WARM_STEPS * games_at_once(worker):
            play.wait(_POLL_SECONDS)
        before, start, swaps = play.stats(), time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            swaps += 1
            loader.offer(models[swaps % 2], swaps)
            play.swap_model(OnSimulatedDevice(device, _next_model(loader, play)), swaps)
            play.wait(_POLL_SECONDS)
        after, end = play.stats(), time.perf_counter()
    rates, usage = after.since(before), device.usage(start, end)
    return FeedResult(
        search_evals_per_second=rate,
        evals_per_second=rates.evaluations_per_second,
        device_busy=usage.busy,
        batch_fill=rates.batch_fill,
        model_swaps=after.generation,
        longest_pause_ms=1000 * usage.longest_pause,
        models=loaded,
        opponent_moves=after.opponents.moves - before.opponents.moves,
    )


def _next_model(loader: ModelLoader, play: SelfPlay) -> Evaluator:
    while (loaded := loader.take()) is None:
        if not loader.busy:
            raise KifumillError("a model did not load: the log above says why")
        play.wait(_POLL_SECONDS)
    return loaded[0]


def bench_worker(
    config: Config, model: bytes, openings: Sequence[Opening], seconds: float
) -> WorkerResult:
    """Play takes turns with the bare evaluator, which repeats a batch from the turn before."""
    evaluator = open_evaluator(model, config.evaluator, -1, config.worker.batch_size)
    sampled, turn = _Sampled(evaluator), seconds / WORKER_ROUNDS / 2
    rounds: list[tuple[WorkerReport, float]] = []
    with _spooling_play(config, sampled, openings) as play:
        play.wait(turn)
        while not play.stats().batches:
            play.wait(turn)
        for _ in range(WORKER_ROUNDS):
            before = play.stats()
            play.wait(turn / 2)
            sampled.sample = None
            play.wait(turn / 2)
            rates = play.stats().since(before)
            while sampled.sample is None:
                play.wait(turn / 10)
            _pause_fully(play)
            rounds.append((rates, _bare_rate(evaluator, *sampled.sample, turn)))
            play.unpause()
        games = play.stats().games
    return WorkerResult(
        evaluator.description,
        statistics.median(rates.evaluations_per_second for rates, _ in rounds),
        statistics.median(bare for _, bare in rounds),
        statistics.median(rates.evaluations_per_second / bare for rates, bare in rounds),
        statistics.median(rates.positions_per_second for rates, _ in rounds),
        games,
    )


def _pause_fully(play: SelfPlay) -> None:
    """Wait until the batches in flight are done, since one thread at a time uses an evaluator."""
    play.pause()
    stats = play.stats()
    quiet_seconds = 0.05 + 5 * stats.device_seconds / stats.batches
    while True:
        batches = play.stats().batches
        play.wait(quiet_seconds)
        if play.stats().batches == batches:
            return


def _bare_rate(evaluator: Evaluator, leaves: Leaves, rows: int, seconds: float) -> float:
    return rows * calls_per_second(lambda: evaluator.evaluate(leaves, rows), seconds)
