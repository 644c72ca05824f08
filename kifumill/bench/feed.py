"""Whether the worker keeps its device busy: against a simulated device, and a real CPU network."""

import copy
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from generator.evaluators.interface import Evaluator
from generator.evaluators.loading import open_evaluator
from generator.evaluators.standin import StandIn
from generator.playstats import PlayRates
from generator.selfplay import SelfPlay, games_at_once
from generator.spool import Spool
from kifumill.bench.evaluator import calls_per_second
from kifumill.bench.search import bench_search
from kifumill_core.config import Config
from kifumill_core.game import Opening
from kifumill_core.leaves import Leaves

ROUNDS = 5
WORKER_ROUNDS = 21
"""Many short turns, since a shared machine's speed drifts from one second to the next."""
DEVICE_SHARE = 0.6
"""The simulated device's rate, as a share of the search's."""
_LATENCY_SHARE = 0.2
"""The part of a full batch's time that does not depend on its rows."""
_OVERSLEEP_SECONDS = 300e-6


class FeedResult(msgspec.Struct):
    search_evals_per_second: float
    evals_per_second: float
    device_busy: float
    """The device's nominal working time over wall time, so a late wake-up counts as idle."""
    batch_fill: float
    model_swaps: int


class WorkerResult(msgspec.Struct):
    evaluator: str
    evals_per_second: float
    bare_evals_per_second: float
    ratio: float
    """The median of the rounds' ratios."""
    positions_per_second: float
    games_spooled: int


class _SimulatedDevice:
    description = "simulated device"

    def __init__(self, batch_seconds: float, batch_size: int, seed: int) -> None:
        self._latency = _LATENCY_SHARE * batch_seconds
        self._row_seconds = (batch_seconds - self._latency) / batch_size
        self._network = StandIn(seed)
        self.busy_seconds = 0.0

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        seconds = self._latency + rows * self._row_seconds
        done = time.perf_counter() + seconds
        self._network.evaluate(leaves, rows)
        time.sleep(max(0.0, done - time.perf_counter() - _OVERSLEEP_SECONDS))
        while time.perf_counter() < done:
            pass
        self.busy_seconds += seconds


class _Sampled:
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
    ):
        settings = config.search, config.selfplay, config.worker
        play = SelfPlay(
            *settings, evaluator, 0, name="bench", seed=0, on_game=spool.add, openings=openings
        )
        play.start()
        try:
            yield play
        finally:
            play.stop()


def bench_feed(config: Config, openings: Sequence[Opening], seconds: float) -> FeedResult:
    """The model is swapped in the middle of each round."""
    worker = config.worker
    groups = max(1, games_at_once(worker) // worker.threads // worker.batch_size)
    rate = bench_search(config, openings, worker.threads, seconds / 2, groups).evals_per_second
    batch_seconds = worker.batch_size / (DEVICE_SHARE * rate)
    devices = [_SimulatedDevice(batch_seconds, worker.batch_size, n) for n in range(ROUNDS + 1)]
    with _spooling_play(config, devices[0], openings) as play:
        play.wait(seconds / 10)
        before, warm_up = play.stats(), devices[0].busy_seconds
        for generation in range(1, ROUNDS + 1):
            play.wait(seconds / ROUNDS / 2)
            play.swap_model(devices[generation], generation)
            play.wait(seconds / ROUNDS / 2)
        busy, after = sum(device.busy_seconds for device in devices) - warm_up, play.stats()
    rates = after.since(before)
    return FeedResult(
        search_evals_per_second=rate,
        evals_per_second=rates.evaluations_per_second,
        device_busy=busy / (after.seconds - before.seconds),
        batch_fill=rates.batch_fill,
        model_swaps=after.generation,
    )


def bench_worker(
    config: Config, model: bytes, openings: Sequence[Opening], seconds: float
) -> WorkerResult:
    """Play takes turns with the bare evaluator, which repeats a batch from the turn before."""
    evaluator = open_evaluator(model, config.evaluator, -1, config.worker.batch_size)
    sampled, turn = _Sampled(evaluator), seconds / WORKER_ROUNDS / 2
    rounds: list[tuple[PlayRates, float]] = []
    with _spooling_play(config, sampled, openings) as play:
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
