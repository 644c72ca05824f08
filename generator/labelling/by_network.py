"""Labels straight from the network: each position is one row of a batch, and there is no tree."""

import math

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from generator.evaluators.interface import READS_HISTORY
from generator.labelling.blocks import Block, BlockQueue, Labels, Roots
from generator.search.driver import Group, split_slots
from kifumill_core.jit import inline, kernel
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.encoding import write_leaf, write_move_number
from kifumill_core.shogi.history import History, forget_moves, remember_move, write_history
from kifumill_core.shogi.leaves import HISTORY_PLIES, Leaves
from kifumill_core.shogi.moves import list_moves, new_move_list

_new_history = stack_array(types.uint16, HISTORY_PLIES)


@inline
def _recall_moves(roots: Roots, root: int, history: History) -> None:
    forget_moves(history)
    end, turn = roots.firsts[root] + roots.plies[root], roots.boards[root].turn
    for age in range(min(roots.plies[root], HISTORY_PLIES), 0, -1):
        remember_move(history, oriented(roots.codes[end - age], (turn + age) & 1), history)


@kernel
def _ask(
    roots: Roots,
    asked: NDArray[np.int64],
    with_move: NDArray[np.bool_],
    leaves: Leaves,
    codes: NDArray[np.uint16],
    with_history: bool,
) -> None:
    """Write a row for each asked root, with its legal moves only if one of them is wanted.

    `codes` gets those moves in real coordinates, in step with `leaves.labels`.
    """
    position, moves, history = new_board_state(), new_move_list(), _new_history()
    for row in range(len(asked)):
        root = asked[row]
        set_state(roots.boards[root], position)
        count = list_moves(position, moves) if with_move[root] else 0
        write_leaf(position, moves, count, leaves, row)
        write_move_number(roots.move_numbers[root], leaves.features[row])
        first, turn = leaves.offsets[row], position.board.turn
        for index in range(count):
            codes[np.uint64(first + index)] = oriented(moves[index], turn)
        if with_history:
            _recall_moves(roots, root, history)
            write_history(history, leaves.features[row])


@kernel
def _take_answers(
    leaves: Leaves, codes: NDArray[np.uint16], asked: NDArray[np.int64], labels: Labels
) -> None:
    for row in range(len(asked)):
        root, first, end = asked[row], leaves.offsets[row], leaves.offsets[row + 1]
        labels.values[root] = leaves.values[row]
        if first == end:
            continue
        best, highest = first, leaves.logits[first]
        for index in range(first, end):
            logit = leaves.logits[np.uint64(index)]
            if logit > highest:
                best, highest = index, logit
        labels.moves[root] = codes[best]
        if labels.codes.shape[1] == 0:
            continue
        policy, count, total = labels.policies[root], end - first, 0.0
        for index in range(count):
            labels.codes[root, index] = codes[first + index]
            policy[index] = math.exp(leaves.logits[first + index] - highest)
            total += policy[index]
        for index in range(count):
            policy[index] /= total
        labels.counts[root] = count


class NetworkLabeller:
    """A client of the driver, with `groups` groups of `rows` positions."""

    def __init__(self, groups: int, rows: int) -> None:
        self.groups = split_slots(groups * rows, groups)
        self._out: dict[int, tuple[Block, NDArray[np.int64]]] = {}  # by each group's `first`
        self._codes = {group.first: np.empty_like(group.leaves.labels) for group in self.groups}

    def begin(self, queue: BlockQueue) -> None:
        """Label this queue's blocks when the driver runs."""
        self._queue, self._block = queue, queue.take()

    def has_work(self) -> bool:
        return bool(self._block or self._out)

    def step(self, group: Group, model: int, first_row: int) -> None:
        codes = self._codes[group.first]
        if group.rows:
            block, asked = self._out.pop(group.first)
            _take_answers(group.leaves, codes, asked, block.labels)
            self._queue.note_labelled(block, group.rows)
            self._block = self._block or self._queue.take()
        group.rows = 0
        if self._block:
            block = self._block
            asked = block.asked[block.started : block.started + group.end - group.first]
            with_history = bool(model & READS_HISTORY)
            _ask(block.roots, asked, block.with_move, group.leaves, codes, with_history)
            self._out[group.first], group.rows = (block, asked), len(asked)
            block.started += len(asked)
            if block.started == len(block.asked):
                self._block = self._queue.take()
