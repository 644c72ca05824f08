"""Records a run beside its collector, on a thread that owns all of the state here.

Nothing that goes wrong in it reaches the collector. Each output fails alone, says so once, and is
tried again at the next reading.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kifumill.monitor.overview import Overview, OverviewReader
from kifumill_core.config.monitor import MonitorSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.worker import PLAYING
from kifumill_core.run.throughput import Throughput, read_throughput, write_throughput
from kifumill_core.system.text import printable

if TYPE_CHECKING:  # imported when first used, so that the collector need not wait for them
    from kifumill.monitor.boards import Boards
    from kifumill.monitor.prometheus import Endpoint

log = logging.getLogger(__name__)


def record_run(run: RunFolder, settings: MonitorSettings, stop: threading.Event) -> None:
    """Take a reading every `settings.seconds`, and a last one when `stop` is set."""
    recorder, last = Recorder(run, settings), time.monotonic()
    wait = min(1.0, settings.seconds)  # the first comes early, to open the endpoint
    while True:
        stopping = stop.wait(wait)
        now, wait = time.monotonic(), settings.seconds
        recorder.record(min(now - last, 2 * wait))  # a suspended process has seen nothing
        last = now
        if stopping:
            return recorder.close()


class Recorder:
    """Takes readings of a run, for its history, TensorBoard and Prometheus."""

    def __init__(self, run: RunFolder, settings: MonitorSettings) -> None:
        self._run, self._settings, self._reader = run, settings, OverviewReader(run)
        self._throughput: Throughput | None = None
        self._boards: Boards | None = None
        self._endpoint: Endpoint | None = None
        self._failing: set[str] = set()
        self._warned: set[str] = set()

    def record(self, seconds: float) -> None:
        """Take a reading that stands for the last `seconds`."""
        with self._attempt("read the run's state"):
            overview = self._reader.read()
            self._log_warnings(overview)
            with self._attempt("serve Prometheus metrics"):
                self._serve(overview)
            with self._attempt("keep the history of throughput"):
                self._keep_throughput(overview, seconds)
            with self._attempt("write TensorBoard's events"):
                self._write_events(overview)

    def close(self) -> None:
        if self._endpoint is not None:
            self._endpoint.close()

    def _log_warnings(self, overview: Overview) -> None:
        for alarm in overview.warnings:
            if alarm.kind not in self._warned:
                log.warning("%s", printable(alarm.message))
        self._warned = {alarm.kind for alarm in overview.warnings}

    def _keep_throughput(self, overview: Overview, seconds: float) -> None:
        if self._throughput is None:
            self._throughput = read_throughput(self._run)
        playing = (worker for worker in overview.workers if worker.report.state == PLAYING)
        rates = {worker.name: worker.report.positions_per_second for worker in playing}
        if not rates and (seconds < self._settings.seconds or not self._throughput.seconds):
            return  # workers have yet to come, or have left before the collector does
        self._throughput.add(seconds, rates)
        write_throughput(self._run, self._throughput)

    def _write_events(self, overview: Overview) -> None:
        if self._settings.tensorboard:
            from kifumill.monitor.boards import Boards

            self._boards = self._boards or Boards(self._run)
            self._boards.record(overview, sum(self._throughput.seconds) if self._throughput else 0)

    def _serve(self, overview: Overview) -> None:
        if port := self._settings.prometheus_port:
            from kifumill.monitor.prometheus import HOST, Endpoint

            if self._endpoint is None:
                self._endpoint = Endpoint(port, overview)
                log.info("metrics are at http://%s:%d/metrics", HOST, port)
            self._endpoint.latest = overview

    @contextmanager
    def _attempt(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if task not in self._failing:
                log.warning("cannot %s (%s): the run goes on, and will try again", task, error)
            self._failing.add(task)
        else:
            self._failing.discard(task)
