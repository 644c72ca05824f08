"""Positions that are labelled together, and the queue that keeps their order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from generator.search.tree import MOVE_ROOM
from kifumill_core.shogi.packing import Boards

LONGEST_HISTORY = 2048
"""The most moves that may lead to a root."""


class Roots(NamedTuple):
    """n possible positions, each with the legal moves that led to it."""

    boards: Boards
    starts: Boards
    """(n,): where each one's moves begin."""
    codes: NDArray[np.uint16]
    """Apery codes in real coordinates. Roots of one game may share them."""
    firsts: NDArray[np.int32]
    """(n,): where each one's moves begin in `codes`."""
    plies: NDArray[np.int32]
    """(n,): how many they are."""
    move_numbers: NDArray[np.int32]
    """(n,): as in the SFEN of each of `boards`. AobaZero's models read it."""

    def part(self, rows: slice) -> "Roots":
        """A view of some of them."""
        boards, starts, codes, firsts, plies, numbers = self
        return Roots(boards[rows], starts[rows], codes, firsts[rows], plies[rows], numbers[rows])


def without_history(boards: Boards, move_numbers: ArrayLike = 1) -> Roots:
    """Positions that no known move led to."""
    zeros = np.zeros(len(boards), np.int32)
    numbers = np.full(len(boards), move_numbers, np.int32)
    return Roots(boards, boards, np.zeros(0, np.uint16), zeros, zeros, numbers)


class Labels(NamedTuple):
    """In step with the roots. Moves are Apery codes in real coordinates.

    If no policy was asked for, `codes` and `policies` have no columns, and only `values` is filled.
    """

    values: NDArray[np.float32]
    """(n,): the chance that the side to move wins."""
    moves: NDArray[np.uint16]
    """(n,): the best move, or 0 if the game is over."""
    counts: NDArray[np.int32]
    """(n,): how many entries of a row of `codes` and `policies` are filled."""
    codes: NDArray[np.uint16]
    """(n, MOVE_ROOM): the legal moves."""
    policies: NDArray[np.float32]
    """(n, MOVE_ROOM): their probabilities."""


class Block:
    """The roots whose indices are in `asked` get labels, which go to `when_labelled`."""

    def __init__(
        self,
        roots: Roots,
        asked: NDArray[np.int64],
        with_policy: bool,
        when_labelled: Callable[[Labels], None],
    ) -> None:
        rows = len(roots.boards)
        wide = rows, MOVE_ROOM if with_policy else 0
        self.roots, self.asked, self.when_labelled = roots, asked, when_labelled
        self.labels = Labels(
            np.full(rows, np.nan, np.float32),
            np.zeros(rows, np.uint16),
            np.zeros(rows, np.int32),
            np.empty(wide, np.uint16),
            np.empty(wide, np.float32),
        )
        self.started, self.unlabelled = 0, len(asked)
        """Counts of the asked roots. Only the thread that took the block changes them."""


class BlockQueue:
    """Hands blocks to any thread, and calls each one's `when_labelled` in their first order.

    One thread at a time draws on `blocks`, and one at a time makes those calls.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks, self._taken = iter(blocks), deque[Block]()
        self._taking, self._delivering = threading.Lock(), threading.Lock()
        self._failed = False  # no block may follow one whose `when_labelled` raised

    def take(self) -> Block | None:
        """The next block that asks for anything, or None once there are no more."""
        with self._taking:
            for block in self._blocks:
                self._taken.append(block)
                if block.unlabelled:
                    return block
                self._deliver()
        return None

    def note_labelled(self, block: Block, roots: int) -> None:
        """So many more of the block's roots have their labels."""
        block.unlabelled -= roots
        if not block.unlabelled:
            self._deliver()

    def _deliver(self) -> None:
        """A thread waits its turn, so that a slow disk holds up labelling and not more memory."""
        with self._delivering:
            while self._taken and not self._taken[0].unlabelled and not self._failed:
                block, self._failed = self._taken.popleft(), True
                block.when_labelled(block.labels)
                self._failed = False
