"""The check's child processes: each has a time bound, and all write to one log."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from kifumill.bench.check.order import Order
from kifumill.machine.own_process import in_own_process
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.threads import in_background

Result = TypeVar("Result")

_BESIDE_SECONDS = 180.0


class Processes:
    """Runs functions that take the order first. None may run beyond `limit` seconds from now."""

    def __init__(self, order: Order, scratch: Path, log: Path, limit: float) -> None:
        self._order, self._scratch, self._log = order, scratch, log
        self._deadline = time.monotonic() + limit

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def new_folder(self) -> Path:
        """An empty folder that is deleted when the check ends."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def run(self, seconds: float, work: Callable[..., Result], *arguments: object) -> Result:
        """Call `work` in a process of its own, for at most `seconds`. See `in_own_process`."""
        bound = max(0.0, min(seconds, self.seconds_left))
        return in_own_process(work, self._order, *arguments, seconds=bound, log=self._log)

    def beside(self, name: str, work: Callable[..., Any], *arguments: object) -> "Future[Any]":
        """Run `work` on the CPU while the cases use the GPU. `name` is for its errors."""

        def run() -> Any:
            try:
                return self.run(_BESIDE_SECONDS, work, *arguments)
            except Exception as error:
                raise KifumillError(f"{name} failed: {error}") from None

        future = in_background(name, run)
        if self._order.gpu < 0:
            future.exception()  # wait for it, since it would slow down cases on the same CPU
        return future

    def note(self, text: str) -> int:
        """Add a line to the log. Gives the offset at which it begins."""
        with self._log.open("ab") as file:
            offset = file.tell()
            file.write(f"{text}\n".encode(errors="replace"))
        return offset

    def log_from(self, offset: int) -> str:
        return self._log.read_bytes()[offset:].decode(errors="replace")
