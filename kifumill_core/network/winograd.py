"""A padded 3x3 convolution of a 9x9 board by Winograd's F(3, 3), on NumPy or CuPy.

The board is exactly 3x3 tiles of 3x3 outputs. Each tile takes 25 multiplies for a pair of channels
in place of 81. Boards are (9, 9, batch, channels), so that every step is a matrix product.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer_setup import import_chainer

chainer = import_chainer()
Array = Any
"""An array of NumPy or CuPy."""

_POINTS = (0.0, 1.0, -1.0, 2.0)  # and infinity


def _evaluation(terms: int) -> np.ndarray:
    """(5, terms): takes a polynomial's coefficients to its values at the five points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _line_transform(tile: np.ndarray) -> np.ndarray:
    """(15, 9): a (5, width) transform on each of a line's three tiles. Rows are (point, tile)."""
    width = tile.shape[1]
    padding = (width - 3) // 2
    line = np.zeros((5, 3, 9 + 2 * padding))
    for index in range(3):
        line[:, index, 3 * index : 3 * index + width] = tile
    return line.reshape(15, -1)[:, padding : padding + 9]


_MATRICES = {
    "input": _line_transform(np.linalg.inv(_evaluation(5)).T),
    "output": _line_transform(_evaluation(3)),
    "kernel": np.kron(_evaluation(3), _evaluation(3)),
}
_on_device: dict[tuple[str, str, Any], Array] = {}


def _matrix(name: str, like: Array) -> Array:
    device = chainer.backend.get_device_from_array(like)
    key = (name, device.name, like.dtype)
    if key not in _on_device:
        _on_device[key] = device.send(_MATRICES[name].astype(like.dtype, order="C"))
    return _on_device[key]


def _to_tiles(name: str, board: Array) -> Array:
    """(9, 9, batch, channels) to (5, 3, 5, 3 * batch, channels)."""
    line = _matrix(name, board)
    rows = line @ board.reshape(9, -1)
    return (line @ rows.reshape(15, 9, -1)).reshape(5, 3, 5, -1, board.shape[-1])


def _to_board(name: str, tiles: Array) -> Array:
    """The transpose of `_to_tiles`."""
    line = _matrix(name, tiles).T
    rows = line @ tiles.reshape(15, 15, -1)
    return (line @ rows.reshape(15, -1)).reshape(9, 9, -1, tiles.shape[-1])


def transform_kernel(kernel: Array) -> Array:
    """(3, 3, in, out) to (5, 1, 5, in, out)."""
    points = _matrix("kernel", kernel) @ kernel.reshape(9, -1)
    return points.reshape(5, 1, 5, *kernel.shape[2:])


def convolve(board: Array, transformed_kernel: Array) -> Array:
    return _to_board("output", _to_tiles("input", board) @ transformed_kernel)


class WinogradConvolution(chainer.FunctionNode):
    """`convolve` of (board, kernel), with first derivatives."""

    def forward(self, inputs: tuple[Array, Array]) -> tuple[Array]:
        board, kernel = inputs
        self.tiles, self.kernel = _to_tiles("input", board), transform_kernel(kernel)
        return (_to_board("output", self.tiles @ self.kernel),)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        tile_grad = _to_tiles("output", output_grads[0].array)
        grads = []
        if 0 in wanted:
            grads.append(_to_board("input", tile_grad @ self.kernel.swapaxes(3, 4)))
        if 1 in wanted:
            point_grad = (self.tiles.swapaxes(3, 4) @ tile_grad).sum(axis=1)
            kernel_grad = _matrix("kernel", point_grad).T @ point_grad.reshape(25, -1)
            grads.append(kernel_grad.reshape(3, 3, *self.kernel.shape[3:]))
        return [chainer.Variable(grad) for grad in grads]
