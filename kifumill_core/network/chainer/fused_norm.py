"""Batch norm, a skip connection and ReLU as one node, for boards of (9, 9, batch, channels).

On a GPU it takes seven kernels forward and seven backward. Sums run over the 81 squares first and
then over the batch, because CuPy is several times slower to sum many short rows.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.elementwise import fused
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.chainer.winograd import Array, FunctionNode
from kifumill_core.network.layers import SQUARES
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON

chainer = import_chainer()


def _rows(board: Array) -> Array:
    return board.reshape(SQUARES, -1, board.shape[-1])


def _channel_sums(rows: Array, times: Array | None = None) -> Array:
    """(channels,): the sums of `rows`, or of its product with `times`, with no temporary."""
    if times is None:
        by_sample = rows.sum(axis=0)
    elif isinstance(rows, np.ndarray):
        by_sample = np.einsum("ijk,ijk->jk", rows, times)
    else:
        dot = chainer.backends.cuda.reduce("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "dot")
        by_sample = dot(rows, times, axis=0)
    return by_sample.sum(axis=0)


@fused
def _centre(xp: Any, rows: Array, sums: Array, share: Any) -> Array:
    return rows - sums * share


@fused
def _update_statistics(
    xp: Any, mean: Array, variance: Array, sums: Array, squares: Array, gamma: Array, *shares: Any
) -> tuple[Array, Array]:
    """Moves the running mean and variance. Gives 1 / the batch's deviation, and gamma times it."""
    share, unbiased_share = shares
    mean += (sums * share - mean) * (1 - NORM_DECAY)
    variance += (squares * unbiased_share - variance) * (1 - NORM_DECAY)
    inverse_deviation = xp.reciprocal(xp.sqrt(squares * share + NORM_EPSILON))
    return inverse_deviation, gamma * inverse_deviation


@fused
def _scale_relu(xp: Any, rows: Array, zero: Array, scale: Array, *addends: Array) -> Array:
    scaled = rows * scale
    for addend in addends:
        scaled += addend
    return xp.maximum(scaled, zero, out=scaled)


@fused
def _scale(xp: Any, rows: Array, scale: Array, *addends: Array) -> Array:
    scaled = rows * scale
    for addend in addends:
        scaled += addend
    return scaled


@fused
def _add_relu(xp: Any, rows: Array, zero: Array, *addends: Array) -> None:
    for addend in addends:
        rows += addend
    xp.maximum(rows, zero, out=rows)


@fused
def _through_relu(xp: Any, grad: Array, output: Array) -> Array:
    return grad * (output > 0)


@fused
def _channel_grads(
    xp: Any, products: Array, beta_grad: Array, inverse_deviation: Array, share: Any
) -> tuple[Array, Array, Array]:
    """Gamma's gradient, and what the batch's variance and mean take from each square's."""
    gamma_grad = products * inverse_deviation
    return gamma_grad, -gamma_grad * inverse_deviation * share, beta_grad * share


@fused
def _board_grad(
    xp: Any, passed: Array, centred: Array, slope: Array, offset: Array, scale: Array
) -> Array:
    grad = centred * slope
    grad += passed
    grad -= offset
    grad *= scale
    return grad


def shift_relu(board: Array, bias: Array, skip: Array | None) -> Array:
    """relu(board + bias + skip), in place."""
    rows = _rows(board)
    _add_relu(rows, rows.dtype.type(0), bias, *([] if skip is None else [_rows(skip)]))
    return rows.reshape(board.shape)


class NormRelu(FunctionNode):
    """Takes (board, gamma, beta) or (board, gamma, beta, skip). Updates the running statistics."""

    def __init__(self, running_mean: Array, running_variance: Array, relu: bool = True) -> None:
        self.running, self.relu = (running_mean, running_variance), relu

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        board, gamma, beta, *skip = inputs
        rows, count = _rows(board), board.size // len(gamma)
        self.share, unbiased_share = (board.dtype.type(1 / n) for n in (count, count - 1))
        sums = _channel_sums(rows)
        self.centred = _centre(rows, sums, self.share)
        squares = _channel_sums(self.centred, self.centred)
        self.inverse_deviation, self.scale = _update_statistics(
            *self.running, sums, squares, gamma, self.share, unbiased_share
        )
        addends = beta, *map(_rows, skip)
        if not self.relu:
            return (_scale(self.centred, self.scale, *addends).reshape(board.shape),)
        self.output = _scale_relu(self.centred, rows.dtype.type(0), self.scale, *addends)
        return (self.output.reshape(board.shape),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        shape, passed = output_grads[0].shape, _rows(output_grads[0].array)
        if self.relu:
            passed = _through_relu(passed, self.output)
        beta_grad = _channel_sums(passed)
        gamma_grad, slope, offset = _channel_grads(
            _channel_sums(passed, self.centred), beta_grad, self.inverse_deviation, self.share
        )
        board_grad = _board_grad(passed, self.centred, slope, offset, self.scale)
        grads = (board_grad.reshape(shape), gamma_grad, beta_grad, passed.reshape(shape))
        return [chainer.Variable(grads[index]) for index in wanted]
