"""Labels from a search. A slot that is done takes the next position, so batches stay full."""

import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import LONGEST_HISTORY, Block, BlockQueue, Labels, Roots
from generator.search.chance import seed_draws
from generator.search.driver import Group, split_slots
from generator.search.forest import OPEN_PLIES, Forest
from generator.search.result import take_result
from generator.search.root import advance_root, set_root, start_search
from generator.search.settings import at_full_strength
from generator.search.tree import DONE, IDLE, OPEN, ROOT, Trees, tree_at
from kifumill_core.config.play import SearchSettings
from kifumill_core.jit import kernel
from kifumill_core.shogi.board import oriented

_BLOCK, _ROOT = range(2)
_LEAST_CHANCE, _MOST_CHANCE = 1e-21, 1 - 2.0**-24
"""Without a proof. A chance of 0 or 1 is a mate, and a mean of float32 values can round to one."""
Owners = NDArray[np.int64]
"""(slots, 2): the number of the block that a slot searches for, and the index of its root."""


@kernel
def _start_searches(
    trees: Trees,
    owners: Owners,
    first: int,
    end: int,
    block: int,
    roots: Roots,
    asked: NDArray[np.int64],
    budget: int,
) -> int:
    """Give the idle ones of slots `first` to `end` the first of the asked roots. Gives how many."""
    started = 0
    for index in range(first, end):
        if started < len(asked) and trees.slots[index].phase == IDLE:
            tree, root = tree_at(trees, index), asked[started]
            first_number = roots.move_numbers[root] - roots.plies[root]
            set_root(tree, roots.starts[root], first_number, roots.plies[root] + OPEN_PLIES)
            for ply in range(roots.firsts[root], roots.firsts[root] + roots.plies[root]):
                advance_root(tree, oriented(roots.codes[ply], tree.nodes[ROOT].board.turn))
            seed_draws(tree.slot, 0)
            start_search(tree, budget, False)
            owners[index, _BLOCK], owners[index, _ROOT] = block, root
            started += 1
    return started


@kernel
def _take_results(
    trees: Trees, owners: Owners, first: int, end: int, block: int, labels: Labels
) -> int:
    """Free the slots from `first` to `end` that are done with a root of `block`. Gives how many."""
    taken = 0
    for index in range(first, end):
        if owners[index, _BLOCK] == block and trees.slots[index].phase == DONE:
            tree, root = tree_at(trees, index), owners[index, _ROOT]
            move, value, count = take_result(tree, labels.codes[root], labels.policies[root])
            is_open = tree.nodes[ROOT].proof == OPEN and not tree.slot.proven
            if is_open and value < _LEAST_CHANCE:
                value = _LEAST_CHANCE
            elif is_open and value > _MOST_CHANCE:
                value = _MOST_CHANCE
            labels.moves[root], labels.values[root], labels.counts[root] = move, value, count
            taken += 1
    return taken


class SearchLabeller:
    """A client of the driver, with `groups` groups of `rows` searches. It adds no noise."""

    def __init__(self, groups: int, rows: int, search: SearchSettings, cache_bytes: int) -> None:
        slots, plies = groups * rows, LONGEST_HISTORY + OPEN_PLIES
        self.groups = split_slots(slots, groups)
        self._forest = Forest(slots, at_full_strength(search), plies, cache_bytes)
        self._owners = np.full((slots, 2), -1, np.int64)
        self._open: dict[int, Block] = {}  # by number: those with a root that has no label yet
        self._number = 0  # of the block that new roots come from

    def begin(self, queue: BlockQueue) -> None:
        """Label this queue's blocks when the driver runs."""
        self._queue = queue
        self._take_block()

    def _take_block(self) -> None:
        self._number += 1
        if block := self._queue.take():
            self._open[self._number] = block

    def has_work(self) -> bool:
        return bool(self._open)

    def step(self, group: Group, model: int, first_row: int) -> None:
        slots = self._forest.trees, self._owners, group.first, group.end
        while block := self._open.get(self._number):
            asked, budget = block.asked[block.started :], self._forest.simulations
            block.started += _start_searches(*slots, self._number, block.roots, asked, budget)
            if block.started < len(block.asked):
                break
            self._take_block()
        self._forest.step(group, model, first_row)
        for number in {self._owners[slot, _BLOCK] for slot in self._forest.finished(group)}:
            block = self._open[number]
            self._queue.note_labelled(block, _take_results(*slots, number, block.labels))
            if not block.unlabelled:
                del self._open[number]
                if self._number not in self._open:
                    self._take_block()
