"""Softmax cross-entropy that looks only at the allowed outputs, about one in thirty, for a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.encoded import Choices

chainer = import_chainer()
FunctionNode: Any = chainer.FunctionNode


class SparseCrossEntropy(FunctionNode):
    """From logits of (rows, outputs) to the sum of the rows' losses."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices

    def forward(self, inputs: tuple[NDArray[np.float32]]) -> tuple[NDArray[np.float32]]:
        (rows, outputs), allowed, indices, weights = self.choices
        logits, owners, target_owners = (
            inputs[0].take(allowed),
            allowed // outputs,
            indices // outputs,
        )
        tops = np.full(rows, np.finfo(np.float32).min)
        np.maximum.at(tops, owners, logits)
        powers = np.exp(logits - tops[owners])
        totals = np.maximum(np.bincount(owners, powers, rows), 1)  # 0 if nothing is allowed
        masses = np.bincount(target_owners, weights, rows)
        self.shares = powers * (masses / totals)[owners]
        loss = masses @ (tops + np.log(totals)) - weights @ inputs[0].take(indices).astype(float)
        return (np.array(loss, np.float32),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        shape, allowed, indices, weights = self.choices
        grads, factor = np.zeros(shape, np.float32), output_grads[0].array
        grads.ravel()[allowed] = self.shares * factor
        grads.ravel()[indices] -= weights * factor
        return [chainer.Variable(grads)]
