"""A network that costs next to nothing, for measuring and testing the search alone."""

import numpy as np
from numpy.typing import NDArray

from generator.evaluators.interface import Evaluator
from kifumill_core.jit import kernel
from kifumill_core.jit.hashing import bytes_hasher, mix
from kifumill_core.shogi.leaves import HAND_OFFSET, HAND_PLANES, POLICY_LABELS, Leaves

_LAST_BYTE = HAND_OFFSET + HAND_PLANES // 8
"""Of dlshogi's 119 planes, whose last is this byte's lowest bit."""
_hash_bytes = bytes_hasher(_LAST_BYTE - 1)


@kernel
def _answer(leaves: Leaves, rows: int, logits: NDArray[np.float32]) -> None:
    for row in range(rows):
        features = leaves.features[row]
        rest = features[_LAST_BYTE - 1] << 1 | features[_LAST_BYTE] & 1
        leaves.values[row] = 0.4 + (mix(_hash_bytes(features), rest) & 0xFFFF) * (0.2 / 0xFFFF)
    for index in range(np.uint32(leaves.offsets[rows])):
        leaves.logits[index] = logits[leaves.labels[index]]


class StandIn(Evaluator):
    """Fixed pseudo-random logits from -2 to 2, and a value of 0.4 to 0.6 hashed from the planes."""

    description = "stand-in"

    def __init__(self, seed: int = 0) -> None:
        bits = np.random.PCG64(seed).random_raw(POLICY_LABELS)  # stable across NumPy versions
        self._logits = (4 * (bits / 2.0**64) - 2).astype(np.float32)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        _answer(leaves, rows, self._logits)
