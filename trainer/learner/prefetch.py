"""Making the next few things on a thread, while the caller works on this one."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Thing = TypeVar("Thing")


class Prefetcher(Generic[Thing]):
    """Gives the results of `make` in order, and keeps `ahead` more under way. 0 uses no thread."""

    def __init__(self, make: Callable[[], Thing], ahead: int) -> None:
        self._make, self._ahead = make, ahead
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._coming: deque[Future[Thing]] = deque()

    def next(self) -> Thing:
        """Raises what `make` raised."""
        if not self._ahead:
            return self._make()
        while len(self._coming) <= self._ahead:
            self._coming.append(self._thread.submit(self._make))
        return self._coming.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
