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

    first: int
    """The asker's own number for the first of them, which comes back with the answers."""
    boards: NDArray[np.uint8]
    """(n, 96): the bytes of each `Board`."""
    move_numbers: Numbers
    """(n,): as in their SFENs."""

    def part(self, start: int, end: int) -> "Questions":
        """A view of some of them."""
        return Questions(self.first + start, self.boards[start:end], self.move_numbers[start:end])


class Answers(NamedTuple):
    """In step with all n of some `Questions`. The width is `search.considered_moves`."""

    first: int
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
def _take_answer(trees: Trees, index: int, codes: MoveList, values: Floats) -> None:
    """Free a slot that is done, and fill one row of `Answers`, which comes as zeros."""
    tree = tree_at(trees, index)
    slot, root = tree.slot, tree.nodes[ROOT]
    slot.phase, values[0] = IDLE, slot.value
    if slot.verdict != PLAYING:
        return
    if slot.proven:
        codes[0] = oriented(slot.move, root.board.turn)
        return
    for column in range(min(root.branch_count, len(codes))):
        branch = _take_best_branch(tree)
        child = tree.nodes[tree.children[branch]]
        least = _LEAST_CHANCE if child.proof == OPEN else 0.0
        codes[column] = oriented(child.move, root.board.turn)
        values[column] = min(max(np.float64(tree.means[branch]), least), 1 - least)


class _Sheet:
    """Questions that were asked together, and their answers so far. The inbox guards the counts."""

    def __init__(self, questions: Questions, width: int) -> None:
        self.boards = questions.boards.view(BOARD).ravel()
        self.move_numbers = questions.move_numbers
        shape = len(self.boards), width
        codes, values = np.zeros(shape, np.uint16), np.zeros(shape, np.float32)
        self.answers = Answers(questions.first, codes, values)
        self.begun = self.answered = 0


class _Inbox:
    """The sheets with questions that no search has begun."""

    def __init__(self) -> None:
        self._waiting, self._changed = deque[_Sheet](), threading.Condition()
        self.is_closed = False

    def put(self, sheet: _Sheet) -> None:
        with self._changed:
            self._waiting.append(sheet)
            self._changed.notify_all()

    def take(self, most: int) -> tuple[_Sheet, int, int] | None:
        """A sheet, and the start and the end of up to `most` of its rows."""
        with self._changed:
            if not self._waiting:
                return None
            sheet = self._waiting[0]
            start, sheet.begun = sheet.begun, min(sheet.begun + most, len(sheet.boards))
            if sheet.begun == len(sheet.boards):
                self._waiting.popleft()
            return sheet, start, sheet.begun

    def count_answer(self, sheet: _Sheet) -> bool:
        """Whether it was the sheet's last."""
        with self._changed:
            sheet.answered += 1
            return sheet.answered == len(sheet.boards)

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
        self._inbox, self._tell = inbox, tell
        self._free = {group.first: list(range(group.first, group.end)) for group in self.groups}
        self._searching: dict[int, tuple[_Sheet, int]] = {}  # the sheet and its row, by slot
        self.away: Callable[[], AbstractContextManager[None]] = nullcontext
        """Tells the other threads that their batches need not wait for this one."""

    def has_work(self) -> bool:
        if not self._searching:
            with self.away():
                self._inbox.wait()
        return not self._inbox.is_closed

    def step(self, group: Group, model: int, first_row: int) -> None:
        free = self._free[group.first]
        while free and (taken := self._inbox.take(len(free))):
            self._start(free, *taken)
        self._forest.step(group, model, first_row)
        for slot in self._forest.finished(group):
            sheet, row = self._searching.pop(slot)
            answers = sheet.answers
            _take_answer(self._forest.trees, slot, answers.codes[row], answers.values[row])
            free.append(slot)
            if self._inbox.count_answer(sheet):
                self._tell(answers)

    def _start(self, free: list[int], sheet: _Sheet, start: int, end: int) -> None:
        owners = {free.pop(): (sheet, row) for row in range(start, end)}
        roots = sheet.boards[start:end], sheet.move_numbers[start:end]
        _start_searches(
            self._forest.trees, np.array(list(owners)), *roots, self._forest.simulations
        )
        self._searching |= owners


class MoveValuer:
    """One device's searches, of `search.simulations` each and without noise."""

    def __init__(self, config: Config, gpu: int) -> None:
        self._config, self._gpu, self._inbox = config, gpu, _Inbox()

    def ask(self, questions: Questions) -> None:
        """Returns at once. They wait until `serve` has room for them."""
        self._inbox.put(_Sheet(questions, self._config.search.considered_moves))

    def close(self) -> None:
        """Make `serve` return soon. Searches that are under way are dropped."""
        self._inbox.close()

    def serve(self, evaluator: Evaluator, tell: Callable[[Answers], None]) -> None:
        """Search until it is closed. `tell` gets the answers, on the search threads."""
        config = self._config
        layout = search_layout(evaluator, config, config.search.simulations, self._gpu)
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
