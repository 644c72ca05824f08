"""Showing how far a long job has come, and how much time it has left."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

OnProgress = Callable[[int, int], None]
"""Is told how much is done, and how much there is in all."""
LOG_SECONDS = 10.0

log = logging.getLogger(__name__)


def no_progress(done: int, total: int) -> None:
    """For a caller that shows none."""


@contextmanager
def progress_bar(description: str) -> Iterator[OnProgress]:
    """A bar on standard error if that is a terminal, and otherwise a log line now and then.

    What is written to the terminal scrolls above the bar.
    """
    console = Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        yield _ProgressLines(description)
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class _ProgressLines:
    """The time left goes by the pace since the last line, as a resumed job starts with a leap."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._last: tuple[float, int] | None = None  # when, and how much was done

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        then, before = self._last = self._last or (now, done)
        if now - then >= LOG_SECONDS and before < done < total:
            left = timedelta(seconds=round((total - done) * (now - then) / (done - before)))
            log.info("%s: %d%%, about %s left", self._description, 100 * done // total, left)
            self._last = now, done
