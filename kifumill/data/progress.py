"""The progress bar of a conversion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

OnProgress = Callable[[int, int], None]
"""Is told how much is done, and how much there is in all."""


def no_progress(done: int, total: int) -> None:
    pass


@contextmanager
def progress_bar(description: str) -> Iterator[OnProgress]:
    """Drawn on standard error if that is a terminal. What is written there scrolls above it."""
    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
