"""Real kifumill processes for the chaos run, the soak and the end-to-end tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil

from kifumill.monitor.status import RunStatus, read_status
from kifumill_core.run.folder import RunFolder

TINY = Path(__file__).with_name("tiny.toml")
PATIENCE = 400.0
"""Seconds. Enough for a first compilation on a loaded machine."""

_TETHER = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
"""On Linux, a command dies with whatever started it, however that ends."""

Found = TypeVar("Found")


class Command:
    """`kifumill ARGUMENTS`, with its output in `log`. As a context, it kills what is left."""

    def __init__(
        self, log: Path, *arguments: object, cwd: Path | None = None, **environment: str
    ) -> None:
        self._log, self.started = log, time.time()
        with log.open("ab") as file:
            self._offset = file.tell()
            self.process = subprocess.Popen(
                [*_TETHER, sys.executable, "-m", "kifumill", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=cwd or log.parent,
                env={**os.environ, **environment},
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        children = self.children().values()
        self.process.kill()
        self.process.wait()
        for child in children:
            with suppress(psutil.Error):
                child.kill()

    @property
    def output(self) -> str:
        with self._log.open("rb") as file:
            file.seek(self._offset)
            return file.read().decode(errors="replace")

    def children(self) -> dict[str, psutil.Process]:
        """A launcher's live children, by name: collector, learner, rater, worker 0."""
        found = {}
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.Error):
                    if "kifumill.launch.child" in (words := child.cmdline()):
                        found[words[-1]] = child
        return found

    def until(self, condition: Callable[[], Found | None], what: str) -> Found:
        """Wait for a condition, but not beyond this command's end."""

        def look() -> Found | None:
            ended = self.process.poll() is not None
            if not (found := condition()) and ended:
                raise RuntimeError(f"the command ended while we waited for {what}")
            return found

        try:
            return wait_for(look, what)
        except (RuntimeError, TimeoutError) as error:
            error.add_note(self.output[-4000:])
            raise

    def until_it_says(self, text: str, times: int = 1) -> None:
        self.until(lambda: self.output.count(text) >= times, repr(text))

    def wait(self) -> int:
        return self.process.wait(PATIENCE)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.wait()


def wait_for(condition: Callable[[], Found | None], what: str) -> Found:
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(0.05)
    return found


def status_of(run: Path, since: float = 0.0) -> RunStatus:
    """Also of a run that has yet to be made."""
    if not (run / "run.json").exists():
        return RunStatus(games=0, positions=0, generation=None)
    return read_status(RunFolder.open(run), since)


def has_ended(process: psutil.Process) -> bool:
    """A zombie has: an orphan's status may go uncollected in a container."""
    try:
        gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return gone or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
