"""Turns self-play's running totals into recent rates, and logs them now and then."""

import logging
from collections import deque

from generator.selfplay.loop import PlayStats
from kifumill_core.run.worker_report import WorkerReport

WINDOW_SECONDS = 10.0
LOG_SECONDS = 60.0

log = logging.getLogger(__name__)


class RateMeter:
    def __init__(self, first: PlayStats) -> None:
        self._first = first
        self._recent = deque([first])
        self._next_log = first.seconds + WINDOW_SECONDS

    def report(self, stats: PlayStats, state: str, device: str) -> WorkerReport:
        self._recent.append(stats)
        while stats.seconds - self._recent[1].seconds > WINDOW_SECONDS:
            self._recent.popleft()
        rates, means = stats.since(self._recent[0]), stats.since(self._first)
        report = WorkerReport(
            state=state,
            device=stats.device or device,
            fallback=stats.fallback,
            device_busy=rates.device_busy,
            generation=stats.generation,
            positions_per_second=rates.positions_per_second,
            evaluations_per_second=rates.evaluations_per_second,
            batch_fill=rates.batch_fill,
            cache_hit_rate=rates.cache_hit_rate,
            bottleneck=rates.bottleneck,
            resign_below=stats.resign_below,
            mean_positions_per_second=means.positions_per_second,
            mean_batch_fill=means.batch_fill,
        )
        if stats.seconds >= self._next_log:
            self._next_log = stats.seconds + LOG_SECONDS
            log.info("%d games, %s", stats.games, report)
        return report
