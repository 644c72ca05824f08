"""Giving each item of one pass once, whichever processes come to draw from it.

A fork copies a generator, and each copy would give all that is left. So every draw first looks at
which process it is in:

| the process | its share |
|---|---|
| a DataLoader's worker, before the first draw | its own part of the data, which it alone reads |
| the same, after the parent has drawn some | every nth of the remaining items |
| any other, the first included | the next item that no process has taken |

In the last two cases a forked process reads the pass anew from its start, because the files that
the parent has open would share their positions with it.
"""

import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import TypeVar

Loader = tuple[int, int]
"""An index from 0, and the number of loaders."""
Item = TypeVar("Item")


def shared_among_processes(items_of: Callable[[Loader], Iterator[Item]]) -> Iterator[Item]:
    """`items_of` gives one loader's items, and the same ones at every call. None is no item."""
    return _draw(items_of, _Tickets())


def _draw(items_of: Callable[[Loader], Iterator[Item]], numbers: Iterator[int]) -> Iterator[Item]:
    loader, known_worker, passed = (0, 1), None, 0
    while True:
        process, worker = os.getpid(), _data_loader_worker()
        if worker and worker != known_worker:
            if passed:
                numbers = count(passed + worker[0], worker[1])
            else:
                loader, numbers = worker, _Tickets()
        items, known_worker, passed = items_of(loader), worker, 0
        while os.getpid() == process:
            number = next(numbers)
            if (item := next(islice(items, number - passed, None), None)) is None:
                return
            passed = number + 1
            yield item


def _data_loader_worker() -> Loader | None:
    """A program that has not imported PyTorch has no DataLoader, so it is never imported here."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


class _Tickets(Iterator[int]):
    """Counts from 0, and gives each number once among all the processes forked since it was made.

    The count is the position of an empty file. Forks share that, and it moves atomically.
    """

    def __init__(self) -> None:
        with tempfile.TemporaryFile(buffering=0) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __next__(self) -> int:
        return os.lseek(self._descriptor, 1, os.SEEK_CUR) - 1
