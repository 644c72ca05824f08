"""Sharing the work among devices: one in this process, or several in a child process each."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from typing import NamedTuple, TypeVar

from kifumill.data.book.devices import DeviceOrder
from kifumill.data.openings.lines import Line, Verdict
from kifumill.data.openings.scout import Method, Scout
from kifumill_core.system.process import ChildProcess, Parent, run_service

Item = TypeVar("Item")


class _Task(NamedTuple):
    seeds: list[str]
    """To play from."""
    lines: list[Line]
    """To judge."""


class _Result(NamedTuple):
    lines: list[Line]
    verdicts: list[Verdict]


class Team:
    """Does what a `Scout` does, with an equal share for each of the children."""

    def __init__(self, children: Sequence[ChildProcess]) -> None:
        self._children = children

    def play(self, seeds: Sequence[str]) -> list[Line]:
        results = self._ask([_Task(share, []) for share in self._shares(seeds)])
        return [line for lines, _ in results for line in lines]

    def judge(self, lines: Sequence[Line]) -> list[Verdict]:
        results = self._ask([_Task([], share) for share in self._shares(lines)])
        return [verdict for _, verdicts in results for verdict in verdicts]

    def _shares(self, items: Sequence[Item]) -> list[list[Item]]:
        count = len(self._children)
        bounds = [len(items) * index // count for index in range(count + 1)]
        return [list(items[first:end]) for first, end in pairwise(bounds)]

    def _ask(self, tasks: Sequence[_Task]) -> list[_Result]:
        for child, task in zip(self._children, tasks, strict=True):
            child.send(task)
        return [child.receive(_Result) for child in self._children]


@contextmanager
def open_scouts(orders: Sequence[DeviceOrder], method: Method) -> Iterator[Scout | Team]:
    if len(orders) == 1:
        yield _open_scout(orders[0], method)
        return
    with ExitStack() as stack:
        children = [stack.enter_context(closing(ChildProcess(__name__))) for _ in orders]
        for child, order in zip(children, orders, strict=True):
            child.send((order, method))
        yield Team(children)


def _open_scout(order: DeviceOrder, method: Method) -> Scout:
    return Scout(order.open(), order.config, method, order.gpu)


def _serve(parent: Parent) -> None:
    parent.die_together()
    scout = _open_scout(*parent.receive(tuple[DeviceOrder, Method]))
    while True:
        seeds, lines = parent.receive(_Task)
        parent.send(_Result(scout.play(seeds), scout.judge(lines)))


if __name__ == "__main__":
    run_service(_serve)
