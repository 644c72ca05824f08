"""The form in which positions cross to a network and its answers come back.

A position is 736 bytes, its bits lowest first. Bytes 0 to 681 are the 62 planes of `input1`,
11 bytes each: 81 squares, then 7 zero bits. From byte 682 come the constant planes of `input2`,
one bit each. They serve every layout at once, and `hand_bits` says which a model reads.

| bits | planes |
|---|---|
| 0 to 56 | dlshogi's: the mover's hand with up to 8 pawns, the other hand, and check |
| 57 to 118 | dlshogi's on entering kings |
| 119 | White is to move |
| 120 to 127 | the move number: none up to 190, then one for each 40 moves |
| 128 to 137, 144 to 153 | the 9th to 18th pawn in the mover's hand, and in the other |

The other bits are zero. From byte 704 come the latest 16 moves, newest first, as uint16: 1 + the
policy label that the move had for its own player, or 0 where the game has no such move.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOARD_PLANES = 62
HAND_PLANES = 57
ENTERING_KING_HAND_PLANES = 119
AOBAZERO_HAND_PLANES = 86
SIDE_HAND_PLANES = 28
"""Of one side's hand in dlshogi's layout. The first `DLSHOGI_PAWNS` of them are its pawns."""
DLSHOGI_PAWNS = 8
PLANE_BYTES = 11
HAND_OFFSET = BOARD_PLANES * PLANE_BYTES
WHITE_BIT = 119
"""Counted from `HAND_OFFSET`."""
MOVE_NUMBER_OFFSET = HAND_OFFSET + 15
MORE_PAWNS_OFFSET = HAND_OFFSET + 16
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


def _aobazero_bits() -> list[int]:
    """Two hands of 38 with up to 18 pawns, check, White to move, and eight for the move number."""
    bits: list[int] = []
    for side in range(2):
        hand = range(side * SIDE_HAND_PLANES, (side + 1) * SIDE_HAND_PLANES)
        more_pawns = 8 * (MORE_PAWNS_OFFSET + 2 * side - HAND_OFFSET)
        bits += [*hand[:DLSHOGI_PAWNS], *range(more_pawns, more_pawns + 10), *hand[DLSHOGI_PAWNS:]]
    move_number = 8 * (MOVE_NUMBER_OFFSET - HAND_OFFSET)
    return [*bits, HAND_PLANES - 1, WHITE_BIT, *range(move_number, move_number + 8)]


HAND_LAYOUTS = (HAND_PLANES, ENTERING_KING_HAND_PLANES, AOBAZERO_HAND_PLANES)
"""How many planes `input2` may have. Their number tells the layouts apart."""


@functools.cache
def hand_bits(hand_planes: int) -> NDArray[np.int32]:
    """(hand_planes,): the bit of each plane of `input2`, counted from `HAND_OFFSET`."""
    is_aobazero = hand_planes == AOBAZERO_HAND_PLANES
    return np.array(_aobazero_bits() if is_aobazero else range(hand_planes), np.int32)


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
