"""A GPU in arithmetic alone: an upload, the compute and a download, each on its own resource."""

import time
from typing import NamedTuple

from generator.evaluators.interface import DeviceEvaluator, Evaluator, Wait
from generator.evaluators.standin import StandIn
from kifumill_core.shogi.leaves import Leaves

COPY_SHARE = 0.35 / 1.3
"""An H100 is estimated to copy a batch of 512 in 0.35 ms, and to compute it in 1.3 ms at 10x192."""


class Usage(NamedTuple):
    """How well the simulated device was fed."""

    busy: float
    """The compute's working time over wall time, so every late wake-up counts as idle."""
    longest_pause: float
    """The most seconds for which it stood idle at a stretch."""


class SimulatedDevice:
    """One thread at a time books batches. A batch costs the same however few its rows."""

    def __init__(self, compute_seconds: float) -> None:
        copy_seconds = COPY_SHARE * compute_seconds
        self._costs = copy_seconds / 2, compute_seconds, copy_seconds / 2
        self._free_at = [0.0] * len(self._costs)
        self._computed: list[float] = []  # when each batch's compute ends

    def book(self, now: float) -> float:
        """Queue a batch. Gives the time at which its answers are back."""
        for stage, cost in enumerate(self._costs):
            now = self._free_at[stage] = max(now, self._free_at[stage]) + cost
        self._computed.append(self._free_at[1])
        return now

    def usage(self, start: float, end: float) -> Usage:
        cost, idle_since, pauses = self._costs[1], start, []
        for done in (*(done for done in self._computed if start < done < end + cost), end + cost):
            pauses.append(max(0.0, done - cost - idle_since))
            idle_since = done
        return Usage(1 - sum(pauses) / (end - start), max(pauses))


class OnSimulatedDevice(DeviceEvaluator):
    """A stand-in answers at the device's pace. `model` is held only to be freed as in play."""

    description = "simulated device"

    def __init__(self, device: SimulatedDevice, model: Evaluator) -> None:
        self._device, self._model, self._network = device, model, StandIn()

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        ready = self._device.book(time.perf_counter())

        def wait() -> None:
            self._network.evaluate(leaves, rows)
            time.sleep(max(0.0, ready - time.perf_counter()))

        return wait
