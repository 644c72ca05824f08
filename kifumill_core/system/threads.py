"""Work that a process does on other threads, beside its main work."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


def in_background(name: str, work: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Start `work` on a thread called `name`. Unlike a pool's, it does not hold up an exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:  # whoever asks for the result raises it
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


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
