"""The form in which positions cross to a network and its answers come back.

A position is 736 bytes, its bits lowest first. Bytes 0 to 681 are the 62 planes of `input1`,
11 bytes each: 81 squares, then 7 zero bits. From byte 682 come the constant planes of `input2`,
one bit each: dlshogi's 57, then its 62 entering-king planes. Zeros follow, and from byte 704 the
latest 16 moves, newest first, as uint16: 1 + the policy label that the move had for its own
player, or 0 where the game has no such move.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOARD_PLANES = 62
HAND_PLANES = 57
ENTERING_KING_HAND_PLANES = 119
PLANE_BYTES = 11
HAND_OFFSET = BOARD_PLANES * PLANE_BYTES
HISTORY_OFFSET = 704
HISTORY_PLIES = 16
FEATURE_BYTES = HISTORY_OFFSET + 2 * HISTORY_PLIES
POLICY_LABELS = 2187
MAX_MOVES = 593
"""The most legal moves that any position has."""
VALUE_SLACK = 1e-3
"""How far outside 0 to 1 rounding may leave a value. ONNX Runtime's sigmoid can give -6e-8."""
SLACK = 16
"""Spare entries at the end of a flat array, for kernels that work in whole vectors."""


class Leaves(NamedTuple):
    """Buffers for one batch. Row r owns offsets[r] to offsets[r + 1] of `labels` and `logits`."""

    features: NDArray[np.uint8]  # in: (rows, FEATURE_BYTES)
    offsets: NDArray[np.int32]  # in: (rows + 1,), starting at 0
    labels: NDArray[np.uint16]  # in: the policy label of each legal move
    logits: NDArray[np.float32]  # out: the raw logit of each legal move
    values: NDArray[np.float32]  # out: (rows,), the chance that the side to move wins


def new_leaves(rows: int) -> Leaves:
    """Zeroed buffers with room for any `rows` positions."""
    return Leaves(
        np.zeros((rows, FEATURE_BYTES), np.uint8),
        np.zeros(rows + 1, np.int32),
        np.zeros(rows * MAX_MOVES + SLACK, np.uint16),
        np.zeros(rows * MAX_MOVES + SLACK, np.float32),
        np.zeros(rows, np.float32),
    )
