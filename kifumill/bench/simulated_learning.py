"""A learner's back end whose GPU is arithmetic alone. Everything on the host is real."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kifumill_core.network.encoded import Encoded
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import Weights, fold_norms
from trainer.backends.protocol import MOMENTS, Answers, LossSums, State, no_losses

_QUEUED_STEPS = 2
"""CUDA queues about a thousand launches, which is two steps, and then makes the host wait."""
_FORWARD_SHARE = 1 / 3


class SimulatedBackend:
    """A `Backend` that learns nothing. `on_step` gets each minibatch, its start and its end."""

    description, on_gpu = "a simulated device", True

    def __init__(
        self, samples_per_second: float, on_step: Callable[[Encoded, float, float], None]
    ) -> None:
        self._rate, self._on_step = samples_per_second, on_step
        self._ends = deque([0.0], _QUEUED_STEPS)
        self.measuring: list[tuple[float, float]] = []
        """The start and end of each spell of validation on the device."""

    def restore(self, state: State) -> None:
        weights = state.weights
        moments = {f"{name}/{moment}": weights[name] for name in weights for moment in MOMENTS}
        self._state = state._replace(moments=moments)

    def step(self, minibatch: Encoded, rate: float) -> LossSums:
        _sleep_until(self._ends[0])
        self._on_step(minibatch, *self._book(minibatch.rows))
        return no_losses()

    def read_losses(self, steps: Sequence[LossSums]) -> list[LossSums]:
        _sleep_until(self._ends[-1])
        return list(steps)

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        self.measuring.append(self._book(_FORWARD_SHARE * sum(each.rows for each in minibatches)))
        _sleep_until(self._ends[-1])
        return no_losses()

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        self.measure(weights, minibatches)
        for each in minibatches:
            yield np.zeros(len(each.legal_indices), np.float32), np.zeros(each.rows, np.float32)

    def state(self) -> State:
        """The weights change a little each time, so that each model is a new one."""
        step, *groups, _ = self._state
        weights, moments, averages = (
            {name: array.copy() for name, array in group.items()} for group in groups
        )
        averages["policy/b"] += np.float32(time.monotonic() % 1)
        return State(step, weights, moments, averages)

    def export(self, weights: Weights) -> bytes:
        return to_onnx(fold_norms(weights))

    def _book(self, samples: float) -> tuple[float, float]:
        start = max(time.monotonic(), self._ends[-1])
        self._ends.append(end := start + samples / self._rate)
        return start, end


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))
