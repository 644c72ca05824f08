"""Drawing the next minibatch while a GPU works on this one."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from kifumill_core.model.encoded import Encoded


class Prefetcher:
    """`draw` runs only within `next`, so outside it the caller may change what `draw` reads."""

    def __init__(self, draw: Callable[[], Encoded], ahead: bool) -> None:
        self._draw = draw
        self._thread = ThreadPoolExecutor(1, "prefetch") if ahead else None
        self._ready: Encoded | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread is not None:
            self._thread.shutdown()

    @contextmanager
    def next(self) -> Iterator[Encoded]:
        minibatch = self._ready or self._draw()
        if self._thread is None:
            yield minibatch
            return
        following = self._thread.submit(self._draw)
        try:
            yield minibatch
        finally:
            self._ready = following.result()
