"""Which models get rated, and when: beside a trainer, or all at once afterwards."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

from kifumill.ratings.device_time import DeviceTime
from kifumill_core.config import Config
from kifumill_core.config.rating import RatingSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.ratings import read_history, read_ratings
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock

_REST_SHARE, _LONGEST_REST = 0.05, 600.0
"""Models change ever more slowly, so the rest between two ratings grows with the time at work."""

log = logging.getLogger(__name__)


def _cpu_seconds() -> float:
    """An engine's time counts once its match is over, and is then waited out."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


class Pace:
    """Keeps this process's CPU time, and its GPU time, within a share of the elapsed time."""

    def __init__(
        self,
        share: float,
        stop: threading.Event,
        wall_clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = _cpu_seconds,
    ) -> None:
        self.device_time, self._stop = DeviceTime(), stop
        wall, cpu = wall_clock(), cpu_clock()
        self._ahead = lambda: (
            max(cpu_clock() - cpu, self.device_time.seconds) / share - (wall_clock() - wall)
        )

    def go_on(self) -> bool:
        """Wait until the time used so far is within the share. False once stopped."""
        return not self._stop.wait(max(0.0, self._ahead()))


def rest_seconds(settings: RatingSettings, seconds_at_work: float) -> float:
    """Before the next rating."""
    return max(settings.interval_seconds, min(_REST_SHARE * seconds_at_work, _LONGEST_REST))


def run_rater(run: RunFolder, config: Config, gpu: int, stop: threading.Event) -> None:
    """Rate the newest model again and again until `stop`.

    It needs a process of its own, and a `rating.share` above 0.
    """
    pace, began = Pace(config.rating.share, stop), time.monotonic()
    while not stop.wait(rest_seconds(config.rating, time.monotonic() - began)) and pace.go_on():
        try:
            newest = run.generations()[1:][-1:]
            if newest and (_unrated(run, newest) or read_history(run).unfinished):
                # Imported late, so that a run's start does not wait for the search to load.
                from kifumill.ratings.anchors import rate_model

                with _lock(run):
                    rate_model(run, config, gpu, newest[0], pace.go_on, pace.device_time)
        except (KifumillError, OSError) as error:
            log.warning("no rating this time: %s", error)


def rate_run(run: RunFolder, config: Config, gpu: int, models: int, stop: threading.Event) -> None:
    """See that `models` of the kept models are rated, evenly spaced up to the newest."""
    from generator.matches.compiling import match_parts  # a run's start need not wait for these
    from kifumill.ratings.anchors import rate_model
    from kifumill_core.run.compilers import compile_ahead

    later = run.generations()[1:]
    if not later:
        raise KifumillError(f"{run.path} has fewer than two models: train it first")
    check_engine(config.rating)
    count = min(models, len(later))
    chosen = [later[(index + 1) * len(later) // count - 1] for index in range(count)]
    with _lock(run):
        # The newest may be rated, and still lack its larger matches.
        for generation in sorted({*_unrated(run, chosen), later[-1]}):
            compile_ahead(match_parts(gpu), stop)
            if not stop.is_set():
                rate_model(run, config, gpu, generation, lambda: not stop.is_set())


def check_engine(settings: RatingSettings) -> None:
    """Raise if `rating.engine` is not installed."""
    if settings.engine:
        from generator.matches.engines import find_engine

        find_engine(settings.engine)


def _unrated(run: RunFolder, generations: list[int]) -> list[int]:
    return sorted(set(generations) - {rating.generation for rating in read_ratings(run)})


def _lock(run: RunFolder) -> BinaryIO:
    run.ratings.parent.mkdir(exist_ok=True)
    if (lock := try_lock(run.ratings.with_suffix(".lock"))) is None:
        raise KifumillError(f"another process is rating {run.path}: wait for it, or stop it")
    return lock
