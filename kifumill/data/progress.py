"""Showing how far a long job has come, and how much time it has left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from kifumill_core.system.progress import ProgressLines

OnProgress = Callable[[int, int], None]
"""Is told how much is done, and how much there is in all."""


def no_progress(done: int, total: int) -> None:
    """For a caller that shows none."""


@contextmanager
def progress_bar(description: str) -> Iterator[OnProgress]:
    """A bar on standard error if that is a terminal, and otherwise a log line now and then.

    What is written to the terminal scrolls above the bar.
    """
    console = Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        yield ProgressLines(description)
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
