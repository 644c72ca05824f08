"""Times the pause in play while a real worker takes a new model from a real trainer.

A worker's reports are too coarse to show a pause of milliseconds. So the worker runs on a thread
of this process, and the main thread watches its count of answered batches.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from generator.selfplay.loop import SelfPlay
from generator.selfplay.stats import PlayStats
from generator.worker import run_worker
from kifumill.bench.check.order import Order
from kifumill.bench.check.play import NO_LEARNING
from kifumill.bench.check.report import SwapTrial
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import ensure_first_model, publish_model
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.threads import in_background

_SWAPS = 2
_POLL_SECONDS = 0.001
_WARM_SECONDS = 2.0
"""Play before measuring. Games that have just begun are in step, and all pause at once."""
_AFTER_SECONDS = 0.3


def swap_models(order: Order, scratch: Path) -> SwapTrial:
    """Call it in a process of its own: the worker and the trainer stop only when that ends."""
    run, config = RunFolder.create(scratch / "run"), order.config
    ensure_first_model(run, config)
    order.start(["trainer", "--dir", run.path, "--bind", "tcp://127.0.0.1:*"], NO_LEARNING)
    models = [random_model(config.network, config.network.seed + 1 + n) for n in range(_SWAPS)]
    threadpool_limits(config.evaluator.cpu_threads)  # as a launcher's worker has
    watch = _Watch(partial(run_worker, config, str(run.path), order.gpu, threading.Event()))
    watch.pause_within(_WARM_SECONDS)
    quiet, pauses, loads = watch.pause_within(order.seconds), [], []
    for model in models:
        generation, began = publish_model(run, model, "user"), time.perf_counter()
        loading = watch.pause_until_playing(generation)
        loads.append(time.perf_counter() - began)
        pauses.append(1000 * max(loading, watch.pause_within(_AFTER_SECONDS)))
    return SwapTrial(watch.stats.device, pauses, loads, 1000 * quiet)


class _Watch:
    """Starts a worker, and gives the longest time between two of its batches, in seconds."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._plays: list[SelfPlay] = []
        self.stats, plays = PlayStats(), self._plays

        class WatchedPlay(SelfPlay):
            def start(self) -> None:
                super().start()
                plays.append(self)

        with patch("generator.worker.SelfPlay", WatchedPlay):
            self._ended = in_background("worker", work)
            while not plays:
                self._wait()

    def pause_within(self, seconds: float) -> float:
        end = time.perf_counter() + seconds
        return self._pause_until(lambda: time.perf_counter() >= end)

    def pause_until_playing(self, generation: int) -> float:
        return self._pause_until(lambda: self.stats.generation == generation)

    def _pause_until(self, is_over: Callable[[], bool]) -> float:
        """It ends on a batch, so that a pause in progress is counted whole."""
        longest, latest = 0.0, time.perf_counter()
        while True:
            self._wait()
            before, self.stats, now = self.stats, self._plays[0].stats(), time.perf_counter()
            if self.stats.batches > before.batches:
                longest, latest = max(longest, now - latest), now
                if is_over():
                    return longest

    def _wait(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._ended.done():
            self._ended.result()
            raise KifumillError("the worker stopped by itself")
