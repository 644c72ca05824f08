"""The host's share of an evaluation: cutting a batch into runs, and feeding them to a model."""

from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from generator.evaluators.interface import Evaluator
from kifumill_core.jit import kernel
from kifumill_core.network.onnx.feeding import NewFeeder, history_of, plane_feeder
from kifumill_core.network.onnx.intake import OUTPUTS, ModelSpec
from kifumill_core.shogi.leaves import (
    FEATURE_BYTES,
    HISTORY_PLIES,
    MAX_MOVES,
    POLICY_LABELS,
    Leaves,
)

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


class Buffers:
    """What one run sends to a device and gets back: packed bits in, the legal moves' logits out.

    A run with fewer rows leaves the rest as they were. They are evaluated again, and ignored.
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


class HostEvaluator(Evaluator):
    """An ONNX Runtime session on the CPU. Kernels make its inputs and pick out the legal logits.

    With a checked model's own session and the defaults, it is the reference for all the others.
    """

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        spec: ModelSpec,
        batch_size: int = 16,
        precision: str = "fp32",
        new_feeder: NewFeeder = plane_feeder,
    ) -> None:
        self.description = f"ONNX Runtime on the CPU, {precision}"
        self.reads_history, self._rows = spec.reads_history, spec.fixed_batch or batch_size
        self._session, self._feed = session, new_feeder(spec, self._rows)
        self._padded = np.zeros((spec.fixed_batch or 0, FEATURE_BYTES), np.uint8)
        self._indices = np.zeros(self._rows * MAX_MOVES, np.int32)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        for first, end in spans(leaves, rows, self._rows, len(self._indices)):
            features = leaves.features[first:end]
            if len(features) < len(self._padded):
                self._padded[: len(features)] = features
                features = self._padded
            policy, values = self._session.run(OUTPUTS, self._feed(features))
            index_moves(leaves, first, end, self._indices)
            logits = leaves.logits[leaves.offsets[first] : leaves.offsets[end]]
            policy.take(self._indices[: len(logits)], out=logits, mode="clip")  # clip: unbuffered
            leaves.values[first:end] = values[: end - first, 0]
