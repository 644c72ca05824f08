"""The `Attention` layer as one Chainer node, in operations that NumPy and CuPy share.

Of its tables of 81 x 81 it keeps only one for the backward pass. They lie as (key, query), so that
softmax's sums add whole rows: both libraries are slow to sum within many short rows.
"""

from typing import Any

from kifumill_core.network.chainer.elementwise import fused
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.chainer.winograd import Array, FunctionNode
from kifumill_core.network.layers import HEAD_CHANNELS, HEAD_PARTS, OFFSETS, SQUARES

chainer = import_chainer()

_LOWEST_LOGIT = -30
"""Below the largest. Chances smaller than this gives add nothing to a sum in float32, but their
products would be denormal numbers, on which a CPU is many times slower."""


@fused
def _exponentiate(xp: Any, logits: Array, largest: Array, lowest: Any) -> None:
    logits -= largest
    xp.maximum(logits, lowest, out=logits)
    xp.exp(logits, out=logits)


@fused
def _through_softmax(xp: Any, grad: Array, mean_grad: Array, chances: Array) -> None:
    grad -= mean_grad
    grad *= chances


@fused
def _sigmoid(xp: Any, gates: Array) -> None:
    """In place, and by tanh, which cannot overflow."""
    gates *= 0.5
    xp.tanh(gates, out=gates)
    gates += 1
    gates *= 0.5


@fused
def _through_gates(xp: Any, grad: Array, shares: Array, mixed: Array) -> tuple[Array, Array]:
    """The gradients of what the squares have gathered, and of their gates."""
    passed = grad * shares
    return passed, passed * mixed * (1 - shares)


def _turned(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


class Attend(FunctionNode):
    """Takes squares of (batch, 81, channels) and the biases, and gives squares too."""

    def __init__(self, offsets: Array) -> None:
        """`offsets` is `OFFSET_BETWEEN.T`, on the device."""
        self.offsets = offsets

    def forward(self, inputs: tuple[Array, Array]) -> tuple[Array]:
        squares, biases = inputs
        xp, rows = chainer.backend.get_array_module(squares), len(squares)
        parts = squares.reshape(rows, SQUARES, -1, HEAD_PARTS, HEAD_CHANNELS)
        self.parts = xp.ascontiguousarray(parts.transpose(3, 0, 2, 1, 4))
        queries, keys, values, shares = self.parts  # each (batch, heads, 81, HEAD_CHANNELS)
        _sigmoid(shares)
        self.chances = table = keys @ _turned(queries)
        table += biases.T.take(self.offsets, axis=1)
        _exponentiate(table, table.max(axis=2, keepdims=True), table.dtype.type(_LOWEST_LOGIT))
        table /= table.sum(axis=2, keepdims=True)
        self.mixed = _turned(table) @ values
        return ((self.mixed * shares).swapaxes(1, 2).reshape(rows, SQUARES, -1),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        queries, keys, values, shares = self.parts
        xp, (rows, heads) = chainer.backend.get_array_module(keys), keys.shape[:2]
        grad = output_grads[0].array.reshape(rows, SQUARES, heads, HEAD_CHANNELS)
        grad = xp.ascontiguousarray(grad.swapaxes(1, 2))
        grad, gate_grad = _through_gates(grad, shares, self.mixed)
        table = values @ _turned(grad)
        _through_softmax(table, (grad * self.mixed).sum(axis=3)[:, :, None], self.chances)
        parts = xp.stack([_turned(table) @ keys, table @ queries, self.chances @ grad, gate_grad])
        bias_grad = xp.zeros((OFFSETS, heads), table.dtype)
        xp.add.at(bias_grad, self.offsets, table.sum(axis=0).transpose(1, 2, 0))
        grads = parts.transpose(1, 3, 2, 0, 4).reshape(rows, SQUARES, -1), bias_grad
        return [chainer.Variable(grads[index]) for index in wanted]
