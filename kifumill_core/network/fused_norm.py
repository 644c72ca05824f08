"""Batch norm, a skip connection and ReLU as one node, for boards of (9, 9, batch, channels).

Boards are viewed as 81 long rows and each channel's numbers are tiled to a row's length: both
NumPy and CuPy are several times slower along a short last axis.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer_setup import import_chainer
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON, SQUARES
from kifumill_core.network.winograd import Array, FunctionNode

chainer = import_chainer()


def _rows(board: Array) -> Array:
    return board.reshape(SQUARES, -1)


def _tiled(by_channel: Array, board: Array) -> Array:
    return chainer.backend.get_array_module(board).tile(by_channel, board.shape[2])


def _channel_sums(rows: Array, channels: int, times: Array | None = None) -> Array:
    if times is None:
        columns = rows.sum(axis=0)
    elif isinstance(rows, np.ndarray):
        columns = np.einsum("ij,ij->j", rows, times)  # no temporary
    else:
        columns = (rows * times).sum(axis=0)
    return columns.reshape(-1, channels).sum(axis=0)


def shift_relu(board: Array, bias: Array, skip: Array | None) -> Array:
    """relu(board + bias + skip), in place."""
    xp, rows = chainer.backend.get_array_module(board), _rows(board)
    rows += _tiled(bias, board)
    if skip is not None:
        rows += _rows(skip)
    return xp.maximum(rows, xp.zeros_like(rows[0]), out=rows).reshape(board.shape)


class NormRelu(FunctionNode):
    """Takes (board, gamma, beta) or (board, gamma, beta, skip). Updates the running statistics."""

    def __init__(self, running_mean: Array, running_variance: Array) -> None:
        self.running_mean, self.running_variance = running_mean, running_variance

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        board, gamma, beta, *skip = inputs
        channels = len(gamma)
        self.count = board.size // channels
        mean = _channel_sums(_rows(board), channels) / self.count
        self.centred = _rows(board) - _tiled(mean, board)
        variance = _channel_sums(self.centred, channels, self.centred) / self.count
        unbiased = variance * (self.count / (self.count - 1))
        self.running_mean += (1 - NORM_DECAY) * (mean - self.running_mean)
        self.running_variance += (1 - NORM_DECAY) * (unbiased - self.running_variance)
        self.inverse_deviation = (variance + NORM_EPSILON) ** -0.5
        self.scale = _tiled(gamma * self.inverse_deviation, board)
        scaled = (self.centred * self.scale).reshape(board.shape)
        self.output = shift_relu(scaled, beta, skip[0] if skip else None)
        return (self.output,)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        shape = self.output.shape
        passed = _rows(output_grads[0].array) * (_rows(self.output) > 0)
        beta_grad = _channel_sums(passed, shape[3])
        gamma_grad = _channel_sums(passed, shape[3], self.centred) * self.inverse_deviation
        slope = gamma_grad * self.inverse_deviation / self.count
        board_grad = self.centred * _tiled(-slope, self.output)
        board_grad += passed
        board_grad -= _tiled(beta_grad / self.count, self.output)
        board_grad *= self.scale
        grads = (board_grad.reshape(shape), gamma_grad, beta_grad, passed.reshape(shape))
        return [chainer.Variable(grads[index]) for index in wanted]
