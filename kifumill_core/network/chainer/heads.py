"""The heads' layers and losses, each as one node with first derivatives.

Chainer takes longer over a node than a GPU takes over a head's arithmetic, and its own functions
make more nodes on the way back.
"""

from collections.abc import Sequence
from typing import Any

from kifumill_core.network.chainer.columns import Array
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.layers import SQUARES

chainer = import_chainer()
FunctionNode: Any = chainer.FunctionNode


class Affine(FunctionNode):
    """(source, matrix), and maybe a bias, to `source @ matrix + bias` along the last axis."""

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        source, self.matrix, *bias = inputs
        self.shape, self.rows = source.shape, source.reshape(-1, source.shape[-1])
        product = self.rows.dot(self.matrix)
        if bias:
            product += bias[0]
        return (product.reshape(*self.shape[:-1], -1),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        grad = output_grads[0].array.reshape(len(self.rows), -1)
        grads = (
            lambda: grad.dot(self.matrix.T).reshape(self.shape),
            lambda: self.rows.T.dot(grad),
            lambda: grad.sum(axis=0),
        )
        return [chainer.Variable(grads[index]()) for index in wanted]


class Flatten(FunctionNode):
    """(9, 9, batch, channels) to (batch, channels * 81)."""

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        self.shape = inputs[0].shape
        return (inputs[0].reshape(SQUARES, -1).T.copy(order="C").reshape(self.shape[2], -1),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        by_square = output_grads[0].array.reshape(-1, SQUARES).T.copy(order="C")
        return [chainer.Variable(by_square.reshape(self.shape))]


class _Loss(FunctionNode):
    """From logits to the sum of their losses. Forward leaves the derivative in `slopes`."""

    slopes: Array

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        return [chainer.Variable(self.slopes * output_grads[0].array)]


class CrossEntropy(_Loss):
    """Between `probabilities` and the softmax of each row of logits plus `penalty`."""

    def __init__(self, probabilities: Array, penalty: Array) -> None:
        self.probabilities, self.penalty = probabilities, penalty

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        xp, logits = chainer.backend.get_array_module(inputs[0]), inputs[0] + self.penalty
        logits -= logits.max(axis=1, keepdims=True)
        self.slopes = xp.exp(logits)
        totals = self.slopes.sum(axis=1, keepdims=True)
        self.slopes *= self.probabilities.sum(axis=1, keepdims=True) / totals
        self.slopes -= self.probabilities
        losses = (xp.log(totals) - logits) * self.probabilities
        return (xp.asarray(losses.sum(axis=1).sum()),)


class BinaryCrossEntropy(_Loss):
    """Between `chances` and the logits' sigmoids, where `mask` is 1."""

    def __init__(self, chances: Array, mask: Array) -> None:
        self.chances, self.mask = chances, mask

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        xp, logits = chainer.backend.get_array_module(inputs[0]), inputs[0]
        softplus = xp.logaddexp(logits, logits.dtype.type(0))
        self.slopes = (xp.exp(logits - softplus) - self.chances) * self.mask
        return (xp.asarray(((softplus - logits * self.chances) * self.mask).sum()),)


class WeightedSum(FunctionNode):
    """Of scalars."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = weights

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        self.factors = [inputs[0].dtype.type(weight) for weight in self.weights]
        first, *others = (each * factor for each, factor in zip(inputs, self.factors, strict=True))
        return (chainer.utils.force_array(sum(others, first)),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        grads = (output_grads[0].array * self.factors[index] for index in wanted)
        return [chainer.Variable(chainer.utils.force_array(grad)) for grad in grads]
