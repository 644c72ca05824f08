"""The network's layers on a CPU: Chainer functions around the kernels of `network.cpu`.

Boards are (batch, 9, 9, channels) in float32. The first convolution reads packed positions.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.cpu import norm
from kifumill_core.network.cpu.arrays import Floats, blank, flat
from kifumill_core.network.cpu.convolution import convolve, kernel_gradient, kernel_panels
from kifumill_core.network.cpu.stem import convolve_bits, filter_gradient
from kifumill_core.network.layers import SQUARES
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON

chainer = import_chainer()
F = chainer.functions
FunctionNode: Any = chainer.FunctionNode
Variable = Any


def _variables(*arrays: Floats) -> list[Variable]:
    return [chainer.Variable(array) for array in arrays]


class _Stem(FunctionNode):
    """Takes the kernel alone."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features

    def forward(self, inputs: tuple[Floats]) -> tuple[Floats]:
        return (convolve_bits(self.features, inputs[0]),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Variable]) -> list[Variable]:
        return _variables(filter_gradient(self.features, output_grads[0].array))


class _Convolution(FunctionNode):
    """Takes (boards, kernel)."""

    def forward(self, inputs: tuple[Floats, Floats]) -> tuple[Floats]:
        self.boards, self.taps = inputs
        return (convolve(self.boards, kernel_panels(self.taps), self.taps.shape[3]),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Variable]) -> list[Variable]:
        grads, reverse = output_grads[0].array, self.taps[::-1, ::-1].swapaxes(2, 3)
        board_grads = convolve(grads, kernel_panels(reverse), reverse.shape[3])
        found = _variables(board_grads, kernel_gradient(self.boards, grads))
        return [found[index] for index in wanted]


def _terms(*by_channel: Floats) -> Floats:
    return np.tile(np.array(by_channel, np.float32), 9)


def _scale_relu(boards: Floats, scale: Floats, shift: Floats, skip: Floats | None) -> Floats:
    result, skipped = blank(boards.shape), boards[:0] if skip is None else skip
    norm.scale_relu(flat(boards), _terms(scale, shift), flat(skipped), flat(result))
    return result


def _scale(boards: Floats, scale: Floats, shift: Floats, skip: Floats | None) -> Floats:
    result = boards * scale
    result += shift
    return result if skip is None else np.add(result, skip, out=result)


class _NormRelu(FunctionNode):
    """Takes (boards, gamma, beta), and maybe a skip. Updates the running statistics."""

    def __init__(self, running_mean: Floats, running_variance: Floats, relu: bool = True) -> None:
        self.running, self.relu = (running_mean, running_variance), relu

    def forward(self, inputs: tuple[Floats, ...]) -> tuple[Floats]:
        boards, gamma, beta, *skip = inputs
        self.boards, self.count = flat(boards), len(boards) * SQUARES
        origin, sums = boards[0, 4, 4], np.zeros((2, 9 * len(gamma)), np.float32)
        norm.add_moments(self.boards, _terms(origin)[0], sums)
        offset, square = sums.reshape(2, 9, -1).sum(axis=1) / self.count
        self.mean, variance = origin + offset, np.maximum(square - offset**2, 0)
        unbiased = variance * (self.count / (self.count - 1))
        for running, latest in zip(self.running, (self.mean, unbiased), strict=True):
            running += (latest - running) * (1 - NORM_DECAY)
        self.inverse_deviation = (variance + NORM_EPSILON) ** -0.5
        self.scale = gamma * self.inverse_deviation
        shift = beta - self.mean * self.scale
        finish = _scale_relu if self.relu else _scale
        self.result = finish(boards, self.scale, shift, skip[0] if skip else None)
        return (self.result,)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Variable]) -> list[Variable]:
        passed, board_grads = blank(self.result.shape), blank(self.result.shape)
        sums, mean = np.zeros((2, 9 * len(self.mean)), np.float32), _terms(self.mean)[0]
        grads = flat(output_grads[0].array)
        passes = self.result if self.relu else np.ones_like(self.result)
        norm.pass_relu(grads, flat(passes), self.boards, mean, flat(passed), sums)
        beta_grad, products = sums.reshape(2, 9, -1).sum(axis=1)
        gamma_grad, share = products * self.inverse_deviation, self.scale / self.count
        slope = -gamma_grad * self.inverse_deviation * share
        terms = _terms(self.scale, slope, -beta_grad * share - slope * self.mean)
        norm.mix_gradient(flat(passed), self.boards, terms, flat(board_grads))
        found = _variables(board_grads, gamma_grad, beta_grad, passed)
        return [found[index] for index in wanted]


def _over_squares(boards: Floats) -> Floats:
    """Each board's sums. NumPy is slow to add up short rows, and BLAS is not."""
    return np.ones(SQUARES, np.float32) @ boards.reshape(len(boards), SQUARES, -1)


class _AddToSquares(FunctionNode):
    """Takes (boards, rows)."""

    def forward(self, inputs: tuple[Floats, Floats]) -> tuple[Floats]:
        boards, rows = inputs
        by_file = boards.reshape(len(rows), 9, -1), np.tile(rows, 9)[:, None]
        return (np.add(*by_file, out=blank(by_file[0].shape)).reshape(boards.shape),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Variable]) -> list[Variable]:
        found = output_grads[0], *_variables(_over_squares(output_grads[0].array))
        return [found[index] for index in wanted]


class _BoardMean(FunctionNode):
    def forward(self, inputs: tuple[Floats]) -> tuple[Floats]:
        return (_over_squares(inputs[0]) / np.float32(SQUARES),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Variable]) -> list[Variable]:
        rows = output_grads[0].array / SQUARES
        return _variables(np.tile(rows, SQUARES).reshape(len(rows), 9, 9, -1))


class CompiledLayers:
    """The `Layers` of a CPU."""

    def arrange(self, features: np.ndarray, dtype: type) -> Variable:
        return features

    def convolve(self, board: Variable, kernel: Variable) -> Variable:
        if board.dtype == np.uint8:
            return _Stem(board).apply((kernel,))[0]
        return _Convolution().apply((board, kernel))[0]

    def prepare_kernel(self, kernel: Floats) -> tuple[Floats, Floats]:
        return kernel, kernel_panels(kernel)

    def convolve_folded(self, board: Variable, prepared: tuple[Floats, Floats]) -> Variable:
        taps, panels = prepared
        if board.dtype == np.uint8:
            return chainer.as_variable(convolve_bits(board, taps))
        return chainer.as_variable(convolve(board.array, panels, taps.shape[3]))

    def pointwise(self, board: Variable, matrix: Variable) -> Variable:
        product = F.matmul(board.reshape(-1, board.shape[3]), matrix)
        return product.reshape(*board.shape[:3], -1)

    def add_to_squares(self, board: Variable, rows: Variable) -> Variable:
        return _AddToSquares().apply((board, rows))[0]

    def board_mean(self, board: Variable) -> Variable:
        return _BoardMean().apply((board,))[0]

    def norm_relu(
        self, board: Variable, norm: list[Any], skip: Variable | None, relu: bool = True
    ) -> Variable:
        gamma, beta, mean, variance = norm
        inputs = (board, gamma, beta) if skip is None else (board, gamma, beta, skip)
        return _NormRelu(mean, variance, relu).apply(inputs)[0]

    def relu_folded(self, board: Variable, bias: Floats, skip: Variable | None) -> Variable:
        ones, skipped = np.ones_like(bias), chainer.as_array(skip)
        return chainer.as_variable(_scale_relu(board.array, ones, bias, skipped))

    def flatten(self, board: Variable) -> Variable:
        return board.transpose(0, 3, 1, 2).reshape(board.shape[0], -1)

    def to_squares(self, board: Variable) -> Variable:
        return board.reshape(len(board), SQUARES, -1)

    def from_squares(self, squares: Variable) -> Variable:
        return squares.reshape(len(squares), 9, 9, -1)
