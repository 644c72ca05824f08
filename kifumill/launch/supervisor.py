"""One child of the launcher: started, listened to, restarted and stopped.

A child's job arrives on its standard input, which the launcher then keeps open: end of file
tells the child that the launcher has died. Its log comes back on a pipe that a thread reads.
"""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, BinaryIO

from kifumill.launch.job import Job
from kifumill.launch.restarts import DONE, LearnerRestarts, Restarts, is_failure
from kifumill_core.run.reports.launcher import Trouble

STOP_SECONDS = 30.0
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_LEVEL = re.compile(r"<(\d+)>")

log = logging.getLogger(__name__)


class Child:
    """A process that does `job`. It inherits `children_lock`, which it holds while it lives."""

    def __init__(
        self, name: str, job: Job, blas_threads: int, children_lock: BinaryIO | None
    ) -> None:
        self.name, self.job = name, job
        self.last_words = ""
        self.given_up = self.is_done = False
        self.failure = ""
        """Why the launcher, whenever it ends, must not report success."""
        threads = dict.fromkeys(_THREAD_VARIABLES, str(blas_threads))
        self._environment = {**threads, **os.environ}
        if threads.keys() & os.environ.keys():  # the user has chosen
            self._environment = dict(os.environ)
        self._children_lock = children_lock
        self._restarts = LearnerRestarts() if job.role == "learner" else Restarts()
        self._last_death = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._listener: threading.Thread | None = None
        self._start_time = 0.0
        """When the process was started, or is next to be."""

    def start_when_due(self) -> None:
        if (
            self._process is not None
            or self.given_up
            or self.is_done
            or time.monotonic() < self._start_time
        ):
            return
        self._start_time, self.last_words = time.monotonic(), ""
        self._process = process = subprocess.Popen(
            # -P keeps the current folder, and so a user's own trainer.py, off the path.
            [sys.executable, "-P", "-m", "kifumill.launch.child", self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            pass_fds=[self._children_lock.fileno()] if self._children_lock else [],
            process_group=0,  # Ctrl-C reaches the launcher alone, which stops the rest in order
        )
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            process.stdin.write(self.job.as_line())
            process.stdin.flush()
        self._listener = threading.Thread(target=self._relay, args=[process.stdout], daemon=True)
        self._listener.start()

    def reap(self, timeout: float = 0) -> int | None:
        """The exit status, once, of a process that has ended."""
        if self._process is None or self._listener is None:
            return None
        try:
            status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        self._listener.join(1)
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()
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
        """Why this child cannot be said to be at work."""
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
            self._process.send_signal(number)

    @property
    def running(self) -> bool:
        return self._process is not None

    def _relay(self, pipe: IO[bytes]) -> None:
        with pipe:
            for raw in iter(lambda: pipe.readline(2**16), b""):
                line = raw.decode(errors="replace").rstrip()
                marked = _LEVEL.match(line)
                level = int(marked[1]) if marked else logging.WARNING  # a traceback or a library
                text = line[marked.end() :] if marked else line
                if level >= logging.CRITICAL or not marked:
                    self.last_words = text
                if level < logging.CRITICAL and text:
                    log.log(level, "%s: %s", self.name, text)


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
