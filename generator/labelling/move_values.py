"""Searches that give a value to each of a position's best moves, for an opening book.

What is asked next depends on the answers so far. So a thread that has run out of questions waits
for more, where a `Labeller`'s would end. Any thread may ask, and the search threads answer.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from generator.labelling.labeller import Layout, search_layout
from generator.search.chance import seed_draws
from generator.search.driver import Driver, Group, drive_here, split_slots
from generator.search.forest import OPEN_PLIES, Forest
from generator.search.root import set_root, start_search
from generator.search.settings import at_full_strength
from generator.search.tree import IDLE, OPEN, ROOT, Floats, Tree, Trees, tree_at
from kifumill_core.config import Config
from kifumill_core.config.play import SearchSettings
from kifumill_core.jit import inline, kernel, signed
from kifumill_core.shogi.board import BOARD, oriented
from kifumill_core.shogi.endings import PLAYING
from kifumill_core.shogi.moves import MoveList
from kifumill_core.shogi.packing import Boards

_LEAST_CHANCE = 1e-6
"""Without a proof. A chance of 0 or 1 is a mate, and a mean of float32 values can round to one."""
_WATCH_SECONDS = 0.2

Numbers = NDArray[np.int64]


class Questions(NamedTuple):
    """n possible positions. Each is searched as if no move had led to it."""

    numbers: Numbers
    """(n,): the asker's own, which come back with the answers."""
    boards: NDArray[np.uint8]
    """(n, 96): the bytes of each `Board`."""
    move_numbers: Numbers
    """(n,): as in their SFENs."""

    def part(self, rows: slice) -> "Questions":
        """A view of some of them."""
        return Questions(self.numbers[rows], self.boards[rows], self.move_numbers[rows])


class Answers(NamedTuple):
    """For n questions, in any order. The width is `search.considered_moves`."""

    numbers: Numbers
    codes: MoveList
    """(n, width): the search's choice, then the most visited others, then zeros.

    They are Apery codes in real coordinates. A game that is over has only zeros.
    """
    values: Floats
    """(n, width): the chance that the side to move wins with each. Only a proof gives 0 or 1.

    A game that is over has its value in the first column.
    """


@kernel
def _start_searches(
    trees: Trees, slots: Numbers, boards: Boards, move_numbers: Numbers, budget: int
) -> None:
    for row in range(len(slots)):
        tree = tree_at(trees, slots[row])
        set_root(tree, boards[row], move_numbers[row], OPEN_PLIES)
        seed_draws(tree.slot, 0)
        start_search(tree, budget, False)


@inline
def _take_best_branch(tree: Tree) -> int:
    """Of the root's branches that are left: the chosen move's, or else the most visited."""
    root = tree.nodes[ROOT]
    best, most = signed(root.first_branch), 0.0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        standing = np.float64(tree.visits[branch]) + 0.5 * tree.means[branch]
        if tree.nodes[tree.children[branch]].move == tree.slot.move:
            standing *= 1e9
        if tree.visits[branch] and standing > most:
            best, most = signed(branch), standing
    tree.visits[best] = 0
    return best


@kernel
def _take_answers(trees: Trees, slots: Numbers, codes: MoveList, values: Floats) -> None:
    """Free the slots, which are done. `codes` comes as zeros."""
    for row in range(len(slots)):
        tree = tree_at(trees, slots[row])
        slot, root = tree.slot, tree.nodes[ROOT]
        slot.phase, values[row, 0] = IDLE, slot.value
        if slot.verdict != PLAYING:
            continue
        if slot.proven:
            codes[row, 0] = oriented(slot.move, root.board.turn)
            continue
        for column in range(min(root.branch_count, codes.shape[1])):
            branch = _take_best_branch(tree)
            child = tree.nodes[tree.children[branch]]
            least = _LEAST_CHANCE if child.proof == OPEN else 0.0
            codes[row, column] = oriented(child.move, root.board.turn)
            values[row, column] = min(max(np.float64(tree.means[branch]), least), 1 - least)


class _Inbox:
    """The questions that no search has begun."""

    def __init__(self) -> None:
        self._waiting, self._changed = deque[Questions](), threading.Condition()
        self.is_closed = False

    def put(self, questions: Questions) -> None:
        with self._changed:
            self._waiting.append(questions)
            self._changed.notify_all()

    def take(self, most: int) -> Questions | None:
        with self._changed:
            if not self._waiting:
                return None
            first = self._waiting.popleft()
            if len(first.numbers) > most:
                self._waiting.appendleft(first.part(slice(most, None)))
            return first.part(slice(most))

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.is_closed)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()


class _Searcher:
    """One thread's client of the driver."""

    def __init__(
        self, layout: Layout, search: SearchSettings, inbox: _Inbox, tell: Callable[[Answers], None]
    ) -> None:
        slots = layout.groups * layout.rows
        self.groups = split_slots(slots, layout.groups)
        self._forest = Forest(slots, at_full_strength(search), OPEN_PLIES, layout.cache_bytes)
        self._inbox, self._tell, self._width = inbox, tell, search.considered_moves
        self._numbers = np.zeros(slots, np.int64)
        self._free = {group.first: list(range(group.first, group.end)) for group in self.groups}
        self._searching = 0
        self.away: Callable[[], AbstractContextManager[None]] = nullcontext
        """Tells the other threads that their batches need not wait for this one."""

    def has_work(self) -> bool:
        if not self._searching:
            with self.away():
                self._inbox.wait()
        return not self._inbox.is_closed

    def step(self, group: Group, model: int, first_row: int) -> None:
        free = self._free[group.first]
        while free and (questions := self._inbox.take(len(free))):
            self._start(np.array([free.pop() for _ in questions.numbers]), questions)
        self._forest.step(group, model, first_row)
        if finished := self._forest.finished(group):
            self._answer(np.array(finished))
            free += finished

    def _start(self, slots: Numbers, questions: Questions) -> None:
        forest, boards = self._forest, questions.boards.view(BOARD).ravel()
        _start_searches(forest.trees, slots, boards, questions.move_numbers, forest.simulations)
        self._numbers[slots] = questions.numbers
        self._searching += len(slots)

    def _answer(self, slots: Numbers) -> None:
        shape = len(slots), self._width
        codes, values = np.zeros(shape, np.uint16), np.zeros(shape, np.float32)
        _take_answers(self._forest.trees, slots, codes, values)
        self._searching -= len(slots)
        self._tell(Answers(self._numbers[slots], codes, values))


class MoveValuer:
    """One device's searches, of `search.simulations` each and without noise."""

    def __init__(self) -> None:
        self._inbox = _Inbox()

    def ask(self, questions: Questions) -> None:
        """Returns at once. They wait until `serve` has room for them."""
        self._inbox.put(questions)

    def close(self) -> None:
        """Make `serve` return soon. Searches that are under way are dropped."""
        self._inbox.close()

    def serve(
        self, evaluator: Evaluator, config: Config, gpu: int, tell: Callable[[Answers], None]
    ) -> None:
        """Search until it is closed. `tell` gets the answers, on the search threads."""
        layout = search_layout(evaluator, config, config.search.simulations, gpu)
        search = replace(config.search, early_stop=False)  # the other moves' values count too
        clients = [_Searcher(layout, search, self._inbox, tell) for _ in range(layout.threads)]
        if not layout.threaded:
            drive_here(clients[0], Lineup(evaluator))
            return
        driver = Driver(clients, Lineup(evaluator), config.worker.batch_size)
        for client in clients:
            client.away = driver.batcher.away
        driver.start()
        try:
            while not driver.wait(_WATCH_SECONDS):
                pass  # a thread's error comes out here, although another may wait for questions
        finally:
            self.close()
            driver.stop()
