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

    If no policy was asked for, `codes` and `policies` have no columns, `counts` is 0, and `moves`
    is certain to be filled only where a move was asked for.
    """

    values: NDArray[np.float32]
    """(n,): the chance that the side to move wins. NaN where there is no label."""
    moves: NDArray[np.uint16]
    """(n,): the best move, or 0 if the game is over."""
    counts: NDArray[np.int32]
    """(n,): how many entries of a row of `codes` and `policies` are filled."""
    codes: NDArray[np.uint16]
    """(n, MOVE_ROOM): the legal moves."""
    policies: NDArray[np.float32]
    """(n, MOVE_ROOM): their probabilities."""
    scores: NDArray[np.int16]
    """(n,): an engine's own, for the side to move, with mates as in YaneuraOu. Otherwise 0."""


class Block:
    """The roots whose indices are in `asked` get labels, which go to `when_labelled`.

    with_move: (n,), the roots whose best move is wanted even without a policy.
    make_sequel: Makes another block from the labels, on any thread. That block's `when_labelled`
        is called straight after this one's.
    """

    def __init__(
        self,
        roots: Roots,
        asked: NDArray[np.int64],
        with_policy: bool,
        when_labelled: Callable[[Labels], None],
        with_move: NDArray[np.bool_] | None = None,
        make_sequel: Callable[[Labels], "Block"] | None = None,
    ) -> None:
        rows = len(roots.boards)
        wide = rows, MOVE_ROOM if with_policy else 0
        self.roots, self.asked, self.when_labelled = roots, asked, when_labelled
        self.with_move = (
            np.full(rows, with_policy) if with_move is None else with_move | with_policy
        )
        self.make_sequel = make_sequel
        self.sequel: Block | None = None
        self.labels = Labels(
            np.full(rows, np.nan, np.float32),
            np.zeros(rows, np.uint16),
            np.zeros(rows, np.int32),
            np.empty(wide, np.uint16),
            np.empty(wide, np.float32),
            np.zeros(rows, np.int16),
        )
        self.started, self.unlabelled = 0, len(asked)
        """Counts of the asked roots. Only the thread that took the block changes them."""


class BlockQueue:
    """Hands blocks to any thread, and calls each one's `when_labelled` in their first order.

    One thread at a time draws on `blocks`, and one at a time makes those calls. A thread that has
    finished a block must call `take` again, even after a None, as the block may have a sequel.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks, self._taken, self._sequels = iter(blocks), deque[Block](), deque[Block]()
        self._taking, self._delivering = threading.Lock(), threading.Lock()
        self._failed = False  # no block may follow one whose `when_labelled` raised

    def take(self) -> Block | None:
        """The next block that asks for anything, or None if there are no more."""
        with self._taking:
            while not self._sequels and (block := next(self._blocks, None)):
                if block.unlabelled:
                    self._taken.append(block)
                    return block
                self._make_sequel(block)
                self._taken.append(block)
                self._deliver()
            return self._sequels.popleft() if self._sequels else None

    def note_labelled(self, block: Block, roots: int) -> None:
        """So many more of the block's roots have their labels."""
        if roots == block.unlabelled:
            self._make_sequel(block)  # before any other thread can find the block done
        block.unlabelled -= roots
        if not block.unlabelled:
            self._deliver()

    def _make_sequel(self, block: Block) -> None:
        if block.make_sequel:
            block.sequel = block.make_sequel(block.labels)
            if block.sequel.unlabelled:
                self._sequels.append(block.sequel)
            else:
                self._make_sequel(block.sequel)

    def _deliver(self) -> None:
        """A thread waits its turn, so that a slow disk holds up labelling and not more memory."""
        with self._delivering:
            while self._taken and not self._taken[0].unlabelled and not self._failed:
                block, self._failed = self._taken.popleft(), True
                block.when_labelled(block.labels)
                if block.sequel:
                    self._taken.appendleft(block.sequel)
                self._failed = False
