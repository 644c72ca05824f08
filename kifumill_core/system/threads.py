"""Small chores that a process repeats beside its main work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(name: str, seconds: float, chore: Callable[[], object]) -> Iterator[None]:
    """Meanwhile, a thread called `name` does `chore` at once and then every `seconds`."""
    done = threading.Event()

    def repeat() -> None:
        chore()
        while not done.wait(seconds):
            chore()

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
