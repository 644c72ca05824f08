"""From packed positions to the inputs of an ONNX model, on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.onnx.intake import HISTORY, ModelSpec
from kifumill_core.shogi.encoding import unpack_planes
from kifumill_core.shogi.leaves import BOARD_PLANES, FEATURE_BYTES, HISTORY_OFFSET

Tensors = dict[str, NDArray[Any]]
Feeder = Callable[[NDArray[np.uint8]], Tensors]
"""From features of (rows, FEATURE_BYTES) to a model's inputs, which last until the next call."""
NewFeeder = Callable[[ModelSpec, int], Feeder]
"""Makes a model's feeder, with buffers for at most so many rows."""

_ROWS_AT_ONCE = 16


def history_of(features: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """A view of each position's latest moves, (rows, HISTORY_PLIES)."""
    return features[:, HISTORY_OFFSET:].view(np.uint16)


def history_input(spec: ModelSpec, features: NDArray[np.uint8]) -> Tensors:
    """The input `history`, if the model has one."""
    return {HISTORY: history_of(features).astype(np.int32)} if spec.reads_history else {}


def plane_feeder(spec: ModelSpec, rows: int) -> Feeder:
    """The feeder of a model that takes its planes unpacked."""
    board = np.zeros((rows, BOARD_PLANES, 9, 9), np.float32)
    hands = np.zeros((rows, spec.hand_planes, 9, 9), np.float32)

    def feed(features: NDArray[np.uint8]) -> Tensors:
        planes = {"input1": board[: len(features)], "input2": hands[: len(features)]}
        unpack_planes(features, *planes.values())
        return planes | history_input(spec, features)

    return feed


def input_batches(
    spec: ModelSpec, features: NDArray[np.uint8], new_feeder: NewFeeder = plane_feeder
) -> Iterator[Tensors]:
    """A model's inputs for these positions, a few at a time. A fixed batch is filled by repeats."""
    rows = spec.fixed_batch or _ROWS_AT_ONCE
    if spec.fixed_batch:
        features = np.resize(features, (len(features) + -len(features) % rows, FEATURE_BYTES))
    return map(new_feeder(spec, rows), np.split(features, range(rows, len(features), rows)))
