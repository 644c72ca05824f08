"""How fast an evaluator is when nothing keeps it waiting."""

import itertools
import time
from collections import deque

from generator.evaluators.accuracy import trial_leaves
from generator.evaluators.interface import IN_FLIGHT, Evaluator, Wait

_ROUNDS = 5


def evaluation_rates(evaluator: Evaluator, batch_size: int, seconds: float) -> list[float]:
    """Evaluations a second in each of a few rounds, with as many batches in flight as in play."""
    batches = itertools.cycle([trial_leaves((), batch_size, seed=3) for _ in range(IN_FLIGHT)])

    def one_round(seconds: float) -> float:
        waits: deque[Wait] = deque()
        rows, started = 0, time.perf_counter()
        while rows < IN_FLIGHT * batch_size or time.perf_counter() - started < seconds:
            if len(waits) == IN_FLIGHT:
                waits.popleft()()
            waits.append(evaluator.submit(next(batches), batch_size))
            rows += batch_size
        for wait in waits:
            wait()
        return rows / (time.perf_counter() - started)

    one_round(0)  # the first batches load kernels and take memory
    return [one_round(seconds / _ROUNDS) for _ in range(_ROUNDS)]
