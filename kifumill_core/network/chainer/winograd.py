"""A padded 3x3 convolution of a 9x9 board by Winograd's F(3, 3), for a GPU.

The board is exactly 3x3 tiles of 3x3 outputs. Each tile takes 25 multiplies for a pair of channels
in place of 81. Boards are (9, 9, batch, channels), and tiles (25, 9 * batch, channels), so that
every step is a matrix product.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.products import batched_product
from kifumill_core.network.chainer.setup import import_chainer

chainer = import_chainer()
FunctionNode: Any = chainer.FunctionNode
Array = Any
"""An array of NumPy or CuPy."""

_POINTS = (0.0, 1.0, -1.0, 2.0)  # and infinity


def _evaluation(terms: int) -> np.ndarray:
    """(5, terms): takes a polynomial's coefficients to its values at the five points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _board_transform(tile: np.ndarray) -> np.ndarray:
    """A (5, width) transform along both axes of each tile: 81 squares to (5, 5, 3, 3) values."""
    width = tile.shape[1]
    padding = (width - 3) // 2
    padded = np.zeros((5, 3, 9 + 2 * padding))
    for index in range(3):
        padded[:, index, 3 * index : 3 * index + width] = tile
    line = padded.reshape(15, -1)[:, padding : padding + 9]
    points_first = np.arange(225).reshape(5, 3, 5, 3).transpose(0, 2, 1, 3).ravel()
    return np.kron(line, line)[points_first]


_KERNEL = np.kron(_evaluation(3), _evaluation(3))
_INPUT = _board_transform(np.linalg.inv(_evaluation(5)).T.round(12))
_OUTPUT_GRAD = _board_transform(_evaluation(3))
_INPUT_GRAD, _OUTPUT = _INPUT.T, _OUTPUT_GRAD.T
_on_device: dict[tuple[int, str, Any], Array] = {}


def _beside(constant: np.ndarray, array: Array) -> Array:
    """One of this module's matrices, with an array's device and type."""
    device = chainer.backend.get_device_from_array(array)
    key = (id(constant), device.name, array.dtype)
    if key not in _on_device:
        _on_device[key] = device.send(constant.astype(array.dtype, order="C"))
    return _on_device[key]


def _transform(matrix: np.ndarray, source: Array, *leading: int) -> Array:
    result = _beside(matrix, source) @ source.reshape(matrix.shape[1], -1)
    return result.reshape(*leading, -1, source.shape[-1])


def transform_kernel(kernel: Array) -> Array:
    """(3, 3, in, out) to (25, in, out)."""
    return (_beside(_KERNEL, kernel) @ kernel.reshape(9, -1)).reshape(25, *kernel.shape[2:])


def convolve(board: Array, transformed_kernel: Array) -> Array:
    """A 3x3 convolution of (81, batch, in) by a transformed kernel, giving (81, batch, out)."""
    return _transform(_OUTPUT, _transform(_INPUT, board, 25) @ transformed_kernel, 9, 9)


class TileSpace:
    """Room for two sets of tiles, which the layers of one training pass use in turn.

    If each layer freed its own, CuPy's pool would cut them up for boards, and waste a quarter.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Array] = {}

    def tiles(self, slot: int, board: Array, channels: int) -> Array:
        """(25, 9 * batch, channels) for this board's batch. It overwrites the slot's last."""
        size = 225 * board.shape[2] * channels
        if len(self._buffers.get(slot, ())) < size:
            self._buffers[slot] = chainer.backend.get_array_module(board).empty(size, board.dtype)
        return self._buffers[slot][:size].reshape(25, -1, channels)

    def transform(self, slot: int, matrix: np.ndarray, board: Array) -> Array:
        """A board's tiles."""
        tiles = self.tiles(slot, board, board.shape[3])
        _beside(matrix, board).dot(board.reshape(81, -1), out=tiles.reshape(225, -1))
        return tiles


class WinogradConvolution(FunctionNode):
    """`convolve` of (board, kernel), with first derivatives.

    Backward makes the tiles again. They are 2.8 times the size of the board, which the layer before
    keeps in any case.
    """

    def __init__(self, space: TileSpace) -> None:
        self.space = space

    def forward(self, inputs: tuple[Array, Array]) -> tuple[Array]:
        self.board, self.kernel = inputs[0], transform_kernel(inputs[1])
        return (self._to_board(self.space.transform(0, _INPUT, self.board), self.kernel, _OUTPUT),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        tile_grad = self.space.transform(0, _OUTPUT_GRAD, output_grads[0].array)
        grads = []
        if 0 in wanted:
            grads.append(self._to_board(tile_grad, self.kernel.swapaxes(1, 2), _INPUT_GRAD))
        if 1 in wanted:
            grads.append(self._kernel_grad(tile_grad))
        return [chainer.Variable(grad) for grad in grads]

    def _to_board(self, tiles: Array, kernel: Array, matrix: np.ndarray) -> Array:
        products = self.space.tiles(1, self.board, kernel.shape[2])
        return _transform(matrix, batched_product(tiles, kernel, products), 9, 9)

    def _kernel_grad(self, tile_grad: Array) -> Array:
        tiles = self.space.transform(1, _INPUT, self.board)
        point_grad = chainer.backend.get_array_module(tiles).empty_like(self.kernel)
        batched_product(tiles.swapaxes(1, 2), tile_grad, point_grad)
        kernel_grad = _beside(_KERNEL, point_grad).T @ point_grad.reshape(25, -1)
        return kernel_grad.reshape(3, 3, *self.kernel.shape[1:])
