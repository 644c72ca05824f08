"""How long rating has kept a GPU from self-play. A process that waits for one uses no CPU time."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from generator.evaluators.interface import Evaluator
from kifumill_core.shogi.leaves import Leaves

Result = TypeVar("Result")


class DeviceTime:
    """It errs on self-play's side: all of a load counts, and so do both of two batches at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock, self._lock = 0.0, clock, threading.Lock()

    def open(self, load: Callable[[], Evaluator]) -> Evaluator:
        """An evaluator whose loading and batches are counted."""
        return _Timed(self.count(load), self)

    def count(self, work: Callable[[], Result]) -> Result:
        started = self._clock()
        try:
            return work()
        finally:
            with self._lock:
                self.seconds += self._clock() - started


class _Timed(Evaluator):
    def __init__(self, evaluator: Evaluator, device_time: DeviceTime) -> None:
        self._evaluator, self._device_time = evaluator, device_time
        self.description = evaluator.description
        self.reads_history = evaluator.reads_history
        if reopen := evaluator.reopen:
            self.reopen = lambda: device_time.open(reopen)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._device_time.count(lambda: self._evaluator.evaluate(leaves, rows))
