"""The timers that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence

Clock = Callable[[], float]
"""Gives seconds, as `time.perf_counter` and `time.process_time` do."""


def stopwatch() -> Callable[[], tuple[float, float]]:
    """Starts now. Calling it gives the wall time and the process's CPU time since, in seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: (time.perf_counter() - wall, time.process_time() - cpu)


def interleaved_rates(
    actions: Sequence[Callable[[], object]], seconds: float, rounds: int = 5
) -> list[list[float]]:
    """Each action's calls a second in each round, over `seconds` for each action in all.

    They take turns, so that a drift in the machine's speed affects all alike.
    """
    for action in actions:
        action()  # the first call compiles, tunes and allocates
    turns = [[_rate(action, seconds / rounds) for action in actions] for _ in range(rounds)]
    return [list(rates) for rates in zip(*turns, strict=True)]


def calls_per_second(
    action: Callable[[], object], seconds: float, clock: Clock = time.perf_counter
) -> float:
    """The rate of `action` over at least `seconds`, after one call to warm up."""
    action()
    return _rate(action, seconds, clock)


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """The median of the ratios of two series, round by round."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def _rate(action: Callable[[], object], seconds: float, clock: Clock = time.perf_counter) -> float:
    """Calls a second, over at least one call."""
    calls, started = 0, clock()
    while calls == 0 or clock() - started < seconds:
        action()
        calls += 1
    return calls / (clock() - started)
