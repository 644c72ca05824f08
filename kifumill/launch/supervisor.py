"""One child of the launcher: started, listened to, restarted and stopped.

Threads copy its log, and whatever it prints, into the launcher's log under the child's name.
"""

import logging
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import BinaryIO

from kifumill.launch.job import Job
from kifumill.launch.restarts import DONE, LearnerRestarts, Restarts, is_failure
from kifumill_core.run.reports.launcher import Trouble
from kifumill_core.system.process import ChildError, ChildProcess

STOP_SECONDS = 30.0

log = logging.getLogger(__name__)


class Child:
    """A process that does `job`, and is started again if it ends.

    `blas_threads` is for its numerical libraries. It holds `children_lock` for as long as it lives,
    so that the next launcher on the run waits for it.
    """

    def __init__(
        self, name: str, job: Job, blas_threads: int, children_lock: BinaryIO | None
    ) -> None:
        self.name, self.job = name, job
        self.given_up = self.is_done = False
        self.failure = ""
        """If it is not empty, why the launcher must not report success when it ends."""
        self._blas_threads, self._children_lock = blas_threads, children_lock
        self._restarts = LearnerRestarts() if job.role == "learner" else Restarts()
        self._last_death = self._fatal_error = self._last_printed = ""
        self._process: ChildProcess | None = None
        self._listeners: list[threading.Thread] = []
        self._start_time = 0.0
        """When the process was started, or is next to be."""

    @property
    def last_words(self) -> str:
        """The error with which the latest process gave up, or else the last line it printed."""
        return self._fatal_error or self._last_printed

    def start_when_due(self) -> None:
        if self.running or self.given_up or self.is_done or time.monotonic() < self._start_time:
            return
        self._start_time, self._fatal_error, self._last_printed = time.monotonic(), "", ""
        self._process = process = ChildProcess(
            "kifumill.launch.child",
            self.name,
            threads=self._blas_threads,
            output=subprocess.PIPE,
            on_log=self._log,
            inherited=[self._children_lock.fileno()] if self._children_lock else [],
        )
        self._listeners = [
            threading.Thread(target=relay, args=[process], daemon=True)
            for relay in (self._relay_log, self._relay_output)
        ]
        for listener in self._listeners:
            listener.start()

    def reap(self, timeout: float = 0) -> int | None:
        """The exit status if the process ends within `timeout` seconds. It is given only once."""
        if self._process is None or (status := self._process.wait(timeout)) is None:
            return None
        for listener in self._listeners:
            listener.join(1)
        self._process = None
        return status

    def plan_restart(self, status: int) -> None:
        """After an end with `status`, set the time of the next start, or give up."""
        if status == DONE:
            self.is_done = True
            return
        if status < 0 or is_failure(status):
            self._last_death = describe_death(status, self.last_words)
        delay = self._restarts.delay_after(status, time.monotonic() - self._start_time)
        if delay is None:
            self.given_up = True
            log.error("%s kept failing (%s), and is not restarted", self.name, self._last_death)
        else:
            self._start_time = time.monotonic() + delay
            log.warning("%s %s: restarting it in %.1f s", self.name, _ending(status), delay)

    def note_checkpoint(self, step: int) -> None:
        if isinstance(self._restarts, LearnerRestarts) and not self.given_up:
            self._restarts.note_checkpoint(step)

    def trouble(self) -> Trouble | None:
        """What `status` is to warn of, if this child keeps dying."""
        restarts = self._restarts
        if self.running:
            restarts.note_work(time.monotonic() - self._start_time)
        if not restarts.is_troubled:
            return None
        times = "once" if restarts.deaths == 1 else f"{restarts.deaths} times"
        how = f"({self._last_death}){', and is not restarted' if self.given_up else ''}"
        if isinstance(restarts, LearnerRestarts):
            died = f"the learner died {times} without getting beyond step {restarts.saved_step:,}"
            return Trouble(self.name, f"learning has stopped: {died} {how}", restarts.saved_step)
        return Trouble(self.name, f"{self.name} kept failing, {times} running {how}")

    def signal(self, number: int) -> None:
        if self._process is not None:
            self._process.popen.send_signal(number)

    @property
    def running(self) -> bool:
        return self._process is not None

    def _relay_log(self, process: ChildProcess) -> None:
        process.send_bytes(self.job.as_bytes())
        with closing(process), suppress(ChildError):
            process.receive(type(None))  # it sends nothing but its log, so this lasts until it ends

    def _relay_output(self, process: ChildProcess) -> None:
        """What a child prints is a traceback, or a library's complaint."""
        assert process.popen.stdout
        with process.popen.stdout as pipe:
            for raw in iter(lambda: pipe.readline(2**16), b""):
                self._last_printed = raw.decode(errors="replace").rstrip()
                self._log("", logging.WARNING, self._last_printed)

    def _log(self, _logger: str, level: int, text: str) -> None:
        if level >= logging.CRITICAL:
            self._fatal_error = text
        else:
            for line in filter(None, text.splitlines()):
                log.log(level, "%s: %s", self.name, line)


def stop_together(children: Sequence[Child]) -> None:
    """Send TERM to all, and kill those that outlast `STOP_SECONDS`."""
    for child in children:
        child.signal(signal.SIGTERM)
    deadline = time.monotonic() + STOP_SECONDS
    for child in children:
        status = child.reap(max(0, deadline - time.monotonic()))
        if child.running:
            child.failure = f"{child.name} did not stop within {STOP_SECONDS:.0f} s and was killed"
            child.signal(signal.SIGKILL)
            child.reap(STOP_SECONDS)
        elif status is not None and status != DONE and (status > 0 or is_failure(status)):
            child.failure = (
                f"{child.name} failed as it stopped ({describe_death(status, child.last_words)})"
            )


def describe_death(status: int, last_words: str) -> str:
    """Why a process ended with this exit status, in a few words."""
    if status == -signal.SIGKILL:
        return "killed, most often for want of memory"
    if status < 0:
        return f"signal {-status}: {signal.strsignal(-status)}"
    return last_words or f"status {status}"


def _ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status}"
    return f"failed with status {status}" if status else "stopped"
