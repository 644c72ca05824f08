"""`bench window` and `bench keep-up`: how fast games reach the learner, and how fresh they are."""

import itertools
import secrets
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from kifumill.bench.games import policy_moves_per_position
from kifumill.bench.simulated_learning import SimulatedBackend
from kifumill.machine.own_process import in_own_process
from kifumill_core.config import Config
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Encoded
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import encode_game_batch, group_games
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from trainer.learner.feeds.feed import FeedState, Share
from trainer.learner.feeds.live import LiveFeed
from trainer.learner.running import run_learner

_ARRIVAL_SECONDS = 0.25
_STAMP_SECONDS = 10_000
"""A game's search values hold the time of its arrival, as a share of this."""
_SETTLING_SECONDS = 2.0


def fill_speed(games: Sequence[Game], positions: int) -> dict[str, float]:
    """How fast a restarted learner fills a window of so many samples, by one core's time.

    The window has its memory before the clock starts.
    """
    settings = LearnerSettings(min_window=positions, max_window=positions)
    with tempfile.TemporaryDirectory(prefix="kifumill-window-") as folder:
        run = RunFolder.create(folder)
        _store(run, games, int(positions / (1 - settings.held_out)))
        LiveFeed(run, LearnerSettings(max_window=1), FeedState(), Share()).refresh()  # warms up
        feed = LiveFeed(run, settings, FeedState(), Share())
        feed.training.paging.join()
        started = time.process_time()
        while not feed.refresh():
            pass
        seconds = time.process_time() - started
    return {
        "samples": (samples := len(feed.training) + len(feed.held_out)),
        "samples_per_second": samples / seconds,
        "policy_moves_per_position": policy_moves_per_position(games),
    }


def keep_up(
    config: Config, games: Sequence[Game], device_rate: float, arrival_rate: float, seconds: float
) -> dict[str, float]:
    """The real learner on a simulated device, while another process stores games.

    `device_busy` counts training and validation, and `training_share` the first alone.
    """
    changes = {"value_horizon": 0, "start_from": ""}
    config = msgspec.structs.replace(
        config, learner=msgspec.structs.replace(config.learner, **changes)
    )
    origin, stop = time.monotonic(), threading.Event()
    steps: list[tuple[float, float, float]] = []

    def note(minibatch: Encoded, start: float, end: float) -> None:
        steps.append((start, end, origin + _STAMP_SECONDS * float(minibatch.search_values.max())))

    with (
        tempfile.TemporaryDirectory(prefix="kifumill-keep-up-") as folder,
        ThreadPoolExecutor(1) as thread,
    ):
        run, backend = RunFolder.create(folder), SimulatedBackend(device_rate, note)
        _store(run, _stamped(games, 0), _first_positions(config.learner))
        learning = thread.submit(run_learner, run, config, -1, stop, backend=backend)
        try:
            while not (steps or learning.done()):
                time.sleep(_ARRIVAL_SECONDS)
            task = run.path, games, arrival_rate, origin, seconds + _SETTLING_SECONDS
            first, last, arrived = in_own_process(_arrive, *task)
        finally:
            stop.set()
        learning.result()
        models = len(run.generations()) - 1
    start, end, newest = np.array(steps).reshape(-1, 3).T
    begin = first + _SETTLING_SECONDS
    if not (counted := (start >= begin) & (start < last)).any():
        raise KifumillError("the learner took no step meanwhile: give more --seconds")

    def share(spans: np.ndarray) -> float:
        return float(np.diff(spans.reshape(-1, 2).clip(begin, last)).sum() / (last - begin))

    return {
        "training_share": (training := share(np.column_stack([start, end]))),
        "device_busy": training + share(np.array(backend.measuring)),
        "newest_sample_seconds": float((start - np.maximum.accumulate(newest))[counted].max()),
        "positions_per_second": arrived / (last - first),
        "models": models,
    }


def _first_positions(settings: LearnerSettings) -> int:
    """Enough that the learner takes a step before any more arrive."""
    return max(settings.min_window, int(settings.batch_size / settings.samples_per_position)) * 2


def _stamped(games: Sequence[Game], seconds: float) -> list[Game]:
    stamp = seconds / _STAMP_SECONDS
    return [replace(game, search_values=np.full(len(game), stamp, np.float32)) for game in games]


def _store(run: RunFolder, games: Sequence[Game], positions: int) -> None:
    """Copies of the games under new ids. They are not checked, which is the collector's work."""
    count = round(positions * len(games) / sum(map(len, games)))
    copies = itertools.islice(itertools.cycle(games), max(1, count))
    renamed = (replace(game, id=secrets.token_hex(16)) for game in copies)
    batches, shards = (
        list(map(encode_game_batch, group_games(renamed))),
        ShardLog(run, StorageSettings()),
    )
    with shards.transaction():
        for batch in batches:
            shards.add(Kind.GAMES, batch)


def _arrive(
    path: Path, games: Sequence[Game], rate: float, origin: float, seconds: float
) -> tuple[float, float, int]:
    """Store games at `rate` positions a second. Gives when it began and ended, and how many."""
    run, first, arrived = RunFolder.open(path), time.monotonic(), 0
    before = read_totals(run).positions
    while (now := time.monotonic()) < first + seconds:
        due = round(rate * (now - first + _ARRIVAL_SECONDS)) - arrived
        _store(run, _stamped(games, now - origin), due)
        arrived = read_totals(run).positions - before
        time.sleep(max(0.0, now + _ARRIVAL_SECONDS - time.monotonic()))
    return first, now, arrived
