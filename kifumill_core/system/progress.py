"""Showing how far a long job has come: by a bar on a terminal, and elsewhere by log lines."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

OnProgress = Callable[[int, int], None]
"""Is told how much is done, and how much there is in all."""

LOG_SECONDS = 10.0

log = logging.getLogger(__name__)


def no_progress(done: int, total: int) -> None:
    """For a caller that shows none."""


@contextmanager
def progress_bar(
    description: str, seconds: float = LOG_SECONDS, console: "Console | None" = None
) -> Iterator[Callable[..., None]]:
    """Yields an `OnProgress`, whose optional third argument is a note to show beside the bar.

    The bar is on `console`, by default standard error, and what is printed scrolls above it. If
    that is no terminal, a line is logged every `seconds` instead.
    """
    from rich.console import Console  # which a worker, say, need not load
    from rich.progress import Progress, TextColumn

    console = console or Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        lines = ProgressLines(description, seconds)
        yield lambda done, total, note="": lines(done, total)
        return
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}")
    with Progress(*columns, console=console, transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task(description, total=None, note="")
        yield lambda done, total, note="": bar.update(task, completed=done, total=total, note=note)


class ProgressLines:
    """An `OnProgress` that logs a line every `seconds`.

    The time left goes by the pace since the last line, because a resumed job seems to do all of
    its earlier work in an instant.
    """

    def __init__(self, description: str, seconds: float = LOG_SECONDS) -> None:
        self._description, self._seconds = description, seconds
        self._last: tuple[float, int] | None = None  # when, and how much was done

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        then, before = self._last = self._last or (now, done)
        if now - then >= self._seconds and before < done < total:
            left = timedelta(seconds=round((total - done) * (now - then) / (done - before)))
            log.info("%s: %d%%, about %s left", self._description, 100 * done // total, left)
            self._last = now, done
