"""Turns self-play's running totals into recent rates, and logs them now and then."""

import logging
from collections import deque

import msgspec

from generator.selfplay.stats import PlayStats
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.logs import ROUTINE

WINDOW_SECONDS = 10.0
LOG_SECONDS = 60.0

log = logging.getLogger(__name__)


class RateMeter:
    """Measures one spell of play, which began with the totals `first`."""

    def __init__(self, first: PlayStats) -> None:
        self._first = first
        self._recent = deque([first])
        self._next_log = first.seconds + WINDOW_SECONDS

    def report(self, stats: PlayStats, hindrance: str = "") -> WorkerReport:
        """The report for the latest totals. `hindrance` is why play is paused, if it is."""
        self._recent.append(stats)
        while stats.seconds - self._recent[1].seconds > WINDOW_SECONDS:
            self._recent.popleft()
        recent, overall = stats.since(self._recent[0]), stats.since(self._first)
        report = msgspec.structs.replace(
            recent,
            state=f"paused: {hindrance}" if hindrance else recent.state,
            mean_positions_per_second=overall.positions_per_second,
            mean_batch_fill=overall.batch_fill,
        )
        if stats.seconds >= self._next_log:
            self._next_log = stats.seconds + LOG_SECONDS
            log.info("%d games, %s", stats.games, report, extra=ROUTINE)
        return report
