"""The host's share of an evaluation: cutting a batch into runs, and feeding them to a model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.network.onnx.intake import HISTORY, ModelSpec
from kifumill_core.shogi.encoding import unpack_planes
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    FEATURE_BYTES,
    HISTORY_OFFSET,
    HISTORY_PLIES,
    MAX_MOVES,
    POLICY_LABELS,
    Leaves,
)

Tensors = dict[str, NDArray[Any]]
Feeder = Callable[[NDArray[np.uint8]], Tensors]
"""From features to a model's inputs, which last until the next call."""
Forward = Callable[[Tensors], Sequence[NDArray[np.float32]]]
"""From those inputs to logits (rows, 2187) and values (rows, 1)."""


_MOVES_A_ROW = 160  # real games average about 90


def move_capacity(rows: int) -> int:
    """Room for the legal moves of nearly any batch. One that has more takes a second run."""
    return rows * _MOVES_A_ROW + MAX_MOVES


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


def history_of(features: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """A view, (rows, HISTORY_PLIES)."""
    return features[:, HISTORY_OFFSET:].view(np.uint16)


class Buffers:
    """What one run sends to a device and gets back: packed bits in, the legal moves' logits out.

    What a short run leaves of the run before it is evaluated again and ignored.
    """

    def __init__(self, rows: int, zeros: Callable[..., np.ndarray], reads_history: bool) -> None:
        """`zeros(shape, dtype)` makes an array, for a GPU in pinned memory."""
        self.features = zeros((rows, FEATURE_BYTES), np.uint8)
        self.moves = zeros((move_capacity(rows),), np.int32)
        """Indices into the run's flattened policy."""
        self.history = zeros((rows, HISTORY_PLIES), np.int32)
        self.logits = zeros(self.moves.shape, np.float32)
        self.values = zeros((rows,), np.float32)
        self._reads_history = reads_history

    def put_questions(self, leaves: Leaves, first: int, end: int) -> None:
        _put_questions(leaves, first, end, self.features, self.moves)
        if self._reads_history:
            self.history[:] = history_of(self.features)

    def take_answers(self, leaves: Leaves, first: int, end: int) -> None:
        _take_answers(self.logits, self.values, leaves, first, end)


@kernel
def _put_questions(
    leaves: Leaves, first: int, end: int, features: NDArray[np.uint8], moves: NDArray[np.int32]
) -> None:
    for row in range(end - first):
        source, target = leaves.features[first + row], features[row]
        for column in range(len(source)):
            target[column] = source[column]
    index_moves(leaves, first, end, moves)


@kernel
def _take_answers(
    logits: NDArray[np.float32], values: NDArray[np.float32], leaves: Leaves, first: int, end: int
) -> None:
    target = leaves.logits[leaves.offsets[first] : leaves.offsets[end]]
    for move in range(len(target)):
        target[move] = logits[move]
    for row in range(end - first):
        leaves.values[first + row] = values[row]


def history_input(spec: ModelSpec, features: NDArray[np.uint8]) -> Tensors:
    """The `history` input of packed rows, (rows, 16), if the model reads one."""
    return {HISTORY: history_of(features).astype(np.int32)} if spec.reads_history else {}


def plane_feeder(spec: ModelSpec, rows: int) -> Feeder:
    """Turns up to `rows` packed rows into the model's inputs, in buffers that it reuses."""
    board = np.zeros((rows, BOARD_PLANES, 9, 9), np.float32)
    hands = np.zeros((rows, spec.hand_planes, 9, 9), np.float32)

    def feed(features: NDArray[np.uint8]) -> Tensors:
        planes = {"input1": board[: len(features)], "input2": hands[: len(features)]}
        unpack_planes(features, *planes.values())
        return planes | history_input(spec, features)

    return feed


class HostEvaluator:
    """Makes the inputs and picks out the legal logits itself, around a model's `Forward`."""

    def __init__(
        self,
        forward: Forward,
        new_feeder: Callable[[ModelSpec, int], Feeder],
        spec: ModelSpec,
        batch_size: int,
        description: str,
    ) -> None:
        self.description, self.reads_history = description, spec.reads_history
        self._rows = spec.fixed_batch or batch_size
        self._forward, self._feed = forward, new_feeder(spec, self._rows)
        self._padded = np.zeros((spec.fixed_batch or 0, FEATURE_BYTES), np.uint8)
        self._indices = np.zeros(self._rows * MAX_MOVES, np.int32)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        for first, end in spans(leaves, rows, self._rows, len(self._indices)):
            features = leaves.features[first:end]
            if len(features) < len(self._padded):
                self._padded[: len(features)] = features
                features = self._padded
            policy, values = self._forward(self._feed(features))
            index_moves(leaves, first, end, self._indices)
            logits = leaves.logits[leaves.offsets[first] : leaves.offsets[end]]
            policy.take(self._indices[: len(logits)], out=logits, mode="clip")  # clip: unbuffered
            leaves.values[first:end] = values[: end - first, 0]
