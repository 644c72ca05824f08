"""The one loop between the network and whatever asks it questions.

A client owns groups of slots. The loop gives each group its answers, lets the client step it, and
sends its new leaves to a batcher, which checks every answer before a client sees it. `drive_here`
does all that on the calling thread. A `Driver` gives each client a thread, and merges their leaves
into full batches for the evaluator's own threads.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

from generator.evaluators.batcher import Batcher, Closed, DirectBatcher
from generator.evaluators.lineup import Lineup
from kifumill_core.shogi.leaves import Leaves, new_leaves

_SWITCH_SECONDS = 0.0002
"""Python's usual 5 ms would let any busy thread keep the device waiting for a batch's time."""


@dataclass
class Group:
    """Slots `first` to `end`, which go to the network together. `rows` of them have a leaf."""

    first: int
    end: int
    leaves: Leaves = field(init=False)
    rows: int = 0

    def __post_init__(self) -> None:
        self.leaves = new_leaves(self.end - self.first)


def split_slots(slots: int, groups: int) -> list[Group]:
    """Groups of nearly equal size that cover the slots."""
    bounds = [slots * index // groups for index in range(groups + 1)]
    return [Group(first, end) for first, end in pairwise(bounds)]


class Client(Protocol):
    """Self-play, a match player, or anything else with leaves. One thread calls its methods."""

    groups: list[Group]

    def has_work(self) -> bool:
        """False ends the loop. It may wait for work, but only while no group has rows."""

    def step(self, group: Group, model: int, first_row: int) -> None:
        """Take the answers to the group's `rows`, if it has any, and write its next leaves.

        It may leave no rows and yet have work, such as a long mate search. A step is always short.
        The model with the `model_tag` `model` answered the rows from `first_row` on.
        """


def _drive(
    client: Client, batcher: Batcher | DirectBatcher, between_steps: Callable[[], None]
) -> None:
    model = batcher.lineup.in_use.tag
    tickets: list[Any] = [None] * len(client.groups)
    while client.has_work():
        for index, group in enumerate(client.groups):
            between_steps()
            first_row = 0
            if tickets[index]:
                model, first_row = batcher.collect(tickets[index], group.leaves)
            client.step(group, model, first_row)
            tickets[index] = group.rows and batcher.submit(group.leaves, group.rows)
        if not any(tickets):
            batcher.pass_turn()


def drive_here(client: Client, lineup: Lineup) -> None:
    """Serve one client until it has no work. Each group is evaluated as it is, on this thread."""
    _drive(client, DirectBatcher(lineup), lambda: None)


class Driver:
    """Serves clients until none has work. It steps one group while another is evaluated."""

    def __init__(self, clients: Sequence[Client], lineup: Lineup, batch_size: int) -> None:
        lone_pair = len(clients) == 1 and len(clients[0].groups) == 2
        self.batcher = Batcher(lineup, batch_size, len(clients), eager=lone_pair)
        self._unpaused, self._done = threading.Event(), threading.Event()
        self._unpaused.set()
        self._errors: list[BaseException] = []
        self._searchers = [
            self._thread(f"search-{index}", partial(self._serve, client))
            for index, client in enumerate(clients)
        ]
        self._evaluator = self._thread("evaluator", self.batcher.serve)
        self._closer = self._thread("closer", self._close_when_served)

    def _thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Closed:
                pass
            except BaseException as error:
                self._errors.append(error)
                self.batcher.close()
                self._unpaused.set()

        return threading.Thread(target=guarded, name=name, daemon=True)

    def _serve(self, client: Client) -> None:
        try:
            _drive(client, self.batcher, self._wait_out_pause)
        finally:
            self.batcher.leave()

    def _wait_out_pause(self) -> None:
        if not self._unpaused.is_set():
            with self.batcher.away():
                self._unpaused.wait()

    def _close_when_served(self) -> None:
        for thread in self._searchers:
            thread.join()
        self.batcher.close()
        self._evaluator.join()
        self._done.set()

    def start(self) -> None:
        """Start the threads, and return at once."""
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        for thread in (*self._searchers, self._evaluator, self._closer):
            thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether every thread has ended. Raises what a thread raised."""
        done = self._done.wait(timeout)
        if self._errors:
            raise self._errors[0]
        return done

    def pause(self) -> None:
        """Hold each client before its next step."""
        if not self._errors:
            self._unpaused.clear()

    def unpause(self) -> None:
        self._unpaused.set()

    def stop(self) -> None:
        """End every client's loop between two steps, and wait for that."""
        self.batcher.close()
        self._unpaused.set()
        if self._closer.ident is not None:
            self._done.wait()
