"""Several models as one: the mean of their chances to win, and the mean of their policies."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from generator.evaluators.batcher import DirectBatcher
from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from kifumill_core.jit import kernel
from kifumill_core.shogi.leaves import Leaves

_LEAST_PROBABILITY = 1e-30


@kernel
def _add_policies(leaves: Leaves, rows: int, sums: NDArray[np.float32]) -> None:
    """Add the softmax of each row's logits to `sums`, which is in step with them."""
    for row in range(rows):
        first, end = leaves.offsets[row], leaves.offsets[row + 1]
        logits, top, total = leaves.logits[first:end], -math.inf, 0.0
        for logit in logits:
            top = max(top, logit)
        for index in range(len(logits)):
            logits[index] = math.exp(np.float32(logits[index] - top))
            total += logits[index]
        for index in range(len(logits)):
            sums[first + index] += logits[index] / total


class Ensemble(Evaluator):
    """The members run one after another. Each is checked for NaN, and falls back, on its own."""

    def __init__(self, members: Sequence[Evaluator]) -> None:
        self._members = [DirectBatcher(Lineup(member)) for member in members]
        self.reads_history = any(member.reads_history for member in members)
        self.description = f"the mean of {len(members)} models, {members[0].description}"

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        values = np.zeros(rows, np.float32)
        policies = np.full(leaves.offsets[rows], _LEAST_PROBABILITY, np.float32)
        for member in self._members:
            member.submit(leaves, rows)
            values += leaves.values[:rows]
            _add_policies(leaves, rows, policies)
        leaves.values[:rows] = values / len(self._members)
        np.log(policies, out=leaves.logits[: len(policies)])
