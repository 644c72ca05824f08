"""The network's layers on a GPU, in two memory layouts: Winograd's, and the one that cuDNN takes.

Boards are Chainer variables. A `*_folded` method is for inference and passes no gradient.
"""

from typing import Any, Protocol

from kifumill_core.network.chainer.fused_norm import NormRelu, shift_relu
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.chainer.winograd import (
    Array,
    TileSpace,
    WinogradConvolution,
    convolve,
    transform_kernel,
)
from kifumill_core.network.layers import SQUARES
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_OFFSET, PLANE_BYTES

chainer = import_chainer()
F = chainer.functions
Variable = Any


class Layers(Protocol):
    """One way to convolve and normalise boards, each in its own layout."""

    def arrange(self, features: Array, dtype: type) -> Variable:
        """What the first convolution reads, from packed positions."""

    def convolve(self, board: Variable, kernel: Variable) -> Variable:
        """By a kernel of (3, 3, in, out)."""

    def prepare_kernel(self, kernel: Array) -> Array:
        """The form that `convolve_folded` takes."""

    def convolve_folded(self, board: Variable, prepared: Array) -> Variable: ...

    def pointwise(self, board: Variable, matrix: Variable) -> Variable:
        """A 1x1 convolution by a matrix of (in, out)."""

    def add_to_squares(self, board: Variable, rows: Variable) -> Variable:
        """Add (batch, channels) to every square."""

    def board_mean(self, board: Variable) -> Variable:
        """(batch, channels)."""

    def norm_relu(
        self, board: Variable, norm: list[Any], skip: Variable | None, relu: bool = True
    ) -> Variable:
        """`norm` is gamma, beta, and the running mean and variance, which are updated.

        Without `relu`, it is the norm and the skip alone.
        """

    def relu_folded(self, board: Variable, bias: Array, skip: Variable | None) -> Variable:
        """May overwrite `board`."""

    def flatten(self, board: Variable) -> Variable:
        """(batch, channels * 81), a channel's squares together."""

    def to_squares(self, board: Variable) -> Variable:
        """(batch, 81, channels)."""

    def from_squares(self, squares: Variable) -> Variable:
        """The board that `to_squares` would make these of."""


def _unpack(features: Array) -> Array:
    """The board's planes as (81, batch, 62)."""
    xp, rows = chainer.backend.get_array_module(features), len(features)
    planes = features[:, :HAND_OFFSET].reshape(rows, BOARD_PLANES, PLANE_BYTES)
    by_byte = xp.ascontiguousarray(planes.transpose(2, 0, 1))
    squares = (by_byte[:, None] >> xp.arange(8, dtype=xp.uint8)[:, None, None]) & 1
    return squares.reshape(-1, rows, BOARD_PLANES)[:SQUARES]


class WinogradLayers:
    """Boards are (9, 9, batch, channels)."""

    def __init__(self) -> None:
        self._space = TileSpace()

    def arrange(self, features: Array, dtype: type) -> Variable:
        self._space = TileSpace()  # a pass begins, maybe with fewer samples than the last
        return chainer.as_variable(_unpack(features).astype(dtype).reshape(9, 9, -1, BOARD_PLANES))

    def convolve(self, board: Variable, kernel: Variable) -> Variable:
        return WinogradConvolution(self._space).apply((board, kernel))[0]

    def prepare_kernel(self, kernel: Array) -> Array:
        return transform_kernel(kernel)

    def convolve_folded(self, board: Variable, prepared: Array) -> Variable:
        return chainer.as_variable(convolve(board.array, prepared))

    def pointwise(self, board: Variable, matrix: Variable) -> Variable:
        product = F.matmul(board.reshape(-1, board.shape[3]), matrix)
        return product.reshape(*board.shape[:3], -1)

    def add_to_squares(self, board: Variable, rows: Variable) -> Variable:
        return board + rows

    def board_mean(self, board: Variable) -> Variable:
        return F.sum(board, axis=(0, 1)) / SQUARES

    def norm_relu(
        self, board: Variable, norm: list[Any], skip: Variable | None, relu: bool = True
    ) -> Variable:
        gamma, beta, mean, variance = norm
        inputs = (board, gamma, beta) if skip is None else (board, gamma, beta, skip)
        return NormRelu(mean, variance, relu).apply(inputs)[0]

    def relu_folded(self, board: Variable, bias: Array, skip: Variable | None) -> Variable:
        return chainer.as_variable(shift_relu(board.array, bias, chainer.as_array(skip)))

    def flatten(self, board: Variable) -> Variable:
        return board.reshape(SQUARES, -1).T.reshape(board.shape[2], -1)

    def to_squares(self, board: Variable) -> Variable:
        return board.reshape(SQUARES, *board.shape[2:]).transpose(1, 0, 2)

    def from_squares(self, squares: Variable) -> Variable:
        return squares.transpose(1, 0, 2).reshape(9, 9, len(squares), -1)


class CudnnLayers:
    """Boards are (batch, channels, 9, 9). These are Chainer's own functions."""

    def arrange(self, features: Array, dtype: type) -> Variable:
        planes = _unpack(features).transpose(1, 2, 0).astype(dtype, order="C")
        return chainer.as_variable(planes.reshape(*planes.shape[:2], 9, 9))

    def convolve(self, board: Variable, kernel: Variable) -> Variable:
        return F.convolution_2d(board, kernel.transpose(3, 2, 0, 1), pad=1)

    def prepare_kernel(self, kernel: Array) -> Array:
        return kernel.transpose(3, 2, 0, 1).copy(order="C")

    def convolve_folded(self, board: Variable, prepared: Array) -> Variable:
        return F.convolution_2d(board, prepared, pad=1)

    def pointwise(self, board: Variable, matrix: Variable) -> Variable:
        return F.convolution_2d(board, matrix.T.reshape(*matrix.shape[::-1], 1, 1))

    def add_to_squares(self, board: Variable, rows: Variable) -> Variable:
        return board + rows.reshape(*rows.shape, 1, 1)

    def board_mean(self, board: Variable) -> Variable:
        return F.sum(board, axis=(2, 3)) / SQUARES

    def norm_relu(
        self, board: Variable, norm: list[Any], skip: Variable | None, relu: bool = True
    ) -> Variable:
        gamma, beta, mean, variance = norm
        options = {"eps": NORM_EPSILON, "decay": NORM_DECAY}
        normed = F.batch_normalization(
            board, gamma, beta, running_mean=mean, running_var=variance, **options
        )
        summed = normed if skip is None else normed + skip
        return F.relu(summed) if relu else summed

    def relu_folded(self, board: Variable, bias: Array, skip: Variable | None) -> Variable:
        planes = board.array
        planes += bias.reshape(-1, 1, 1)
        if skip is not None:
            planes += skip.array
        return F.relu(planes)

    def flatten(self, board: Variable) -> Variable:
        return board.reshape(board.shape[0], -1)

    def to_squares(self, board: Variable) -> Variable:
        return board.reshape(len(board), -1, SQUARES).transpose(0, 2, 1)

    def from_squares(self, squares: Variable) -> Variable:
        return squares.transpose(0, 2, 1).reshape(len(squares), -1, 9, 9)
