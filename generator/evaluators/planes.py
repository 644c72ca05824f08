"""How a batch is cut into runs of a network, and the evaluator that feeds one whole planes."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.leaves import BOARD_PLANES, MAX_MOVES, POLICY_LABELS, Leaves
from kifumill_core.network.intake import ModelSpec
from kifumill_core.shogi.encoding import unpack_planes

Planes = NDArray[np.float32]
Forward = Callable[[Planes, Planes], tuple[Planes, Planes]]
"""From input1 and input2 to logits (rows, 2187) and values (rows, 1)."""


def spans(leaves: Leaves, rows: int, max_rows: int, max_moves: int) -> Iterator[tuple[int, int]]:
    """Cut the rows into the fewest runs (first, end) that have room for their rows and moves."""
    first, offsets = 0, leaves.offsets
    while first < rows:
        end = min(first + max_rows, rows)
        if offsets[end] - offsets[first] > max_moves:
            end = int(np.searchsorted(offsets[:end], offsets[first] + max_moves, "right")) - 1
        yield first, end
        first = end


@kernel
def index_moves(leaves: Leaves, first: int, end: int, indices: NDArray[np.int32]) -> None:
    """Where each legal move of a run lies in that run's flattened policy."""
    start = leaves.offsets[first]
    for row in range(first, end):
        for move in range(leaves.offsets[row], leaves.offsets[row + 1]):
            indices[move - start] = (row - first) * POLICY_LABELS + leaves.labels[move]


class PlaneEvaluator:
    """Unpacks the planes and picks out the legal logits on the host, around any `Forward`."""

    def __init__(self, forward: Forward, spec: ModelSpec, batch_size: int, description: str) -> None:
        self.description = description
        self._forward, self._padded = forward, spec.fixed_batch is not None
        size = spec.fixed_batch or batch_size
        self._board = np.zeros((size, BOARD_PLANES, 9, 9), np.float32)
        self._hands = np.zeros((size, spec.hand_planes, 9, 9), np.float32)
        self._indices = np.zeros(size * MAX_MOVES, np.int32)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        for first, end in spans(leaves, rows, len(self._board), len(self._indices)):
            board, hands = self._board[: end - first], self._hands[: end - first]
            unpack_planes(leaves.features[first:end], board, hands)
            if self._padded:
                board, hands = self._board, self._hands
            policy, values = self._forward(board, hands)
            index_moves(leaves, first, end, self._indices)
            logits = leaves.logits[leaves.offsets[first] : leaves.offsets[end]]
            policy.take(self._indices[: len(logits)], out=logits, mode="clip")  # clip: unbuffered
            leaves.values[first:end] = values[: end - first, 0]
