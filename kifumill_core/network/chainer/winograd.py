"""A padded 3x3 convolution of a 9x9 board by Winograd's F(3, 3), for a GPU.

Each tile takes 25 multiplies for a pair of channels in place of 81. Boards are (9, 9, batch,
channels), and tiles (25, 9 * batch, channels), so that the multiplies are 25 matrix products.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.columns import Array, blank, contiguous, twin_of
from kifumill_core.network.chainer.products import batched_product
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.chainer.transforms import (
    INPUT,
    OUTPUT,
    kernel_gradient,
    transform_kernel,
)
from kifumill_core.network.layers import SQUARES

chainer = import_chainer()
FunctionNode: Any = chainer.FunctionNode

_GRADIENT_PARTS = 9
"""A kernel's gradient is summed in parts, as 25 small results cannot fill a GPU. It divides 9."""


@twin_of("""
KERNEL(sum_squares, In board, Out rows) {
    THREAD
    float sum = 0;
    EACH(s, 81) sum += board[s * count + i];
    rows[i] = sum;
}
""")
def _sum_squares(board: Array, rows: Array) -> None:
    np.sum(board, axis=(0, 1), out=rows)


def _over_squares(board: Array) -> Array:
    rows = blank(board, board.shape[2:])
    _sum_squares(rows.size, rows.shape[1], board, rows)
    return rows


def convolve(board: Array, transformed_kernel: Array) -> Array:
    """A 3x3 convolution of (9, 9, batch, in) by a transformed kernel, giving (9, 9, batch, out)."""
    lines, (_, inputs, outputs) = 9 * board.shape[2], transformed_kernel.shape
    tiles = INPUT.to_tiles(contiguous(board), blank(board, (25, lines, inputs)))
    tiles = batched_product(tiles, transformed_kernel, blank(board, (25, lines, outputs)))
    return OUTPUT.to_board(tiles)


class TileSpace:
    """Room for two sets of tiles, which the layers of one training pass use in turn.

    If each layer freed its own, CuPy's pool would cut them up for boards, and waste a quarter.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Array] = {}

    def tiles(self, slot: int, board: Array, channels: int) -> Array:
        """(25, 9 * batch, channels) for this board's batch. It overwrites the slot's last."""
        shape, held = (25, 9 * board.shape[2], channels), self._buffers.get(slot)
        size = 25 * shape[1] * channels
        if held is None or held.size < size:
            held = self._buffers[slot] = blank(board, shape)
        return held if held.shape == shape else held.ravel()[:size].reshape(shape)


class WinogradConvolution(FunctionNode):
    """`convolve` of (board, kernel), with first derivatives.

    Two more inputs, (matrix, rows), add `rows @ matrix` to every square. With a matrix alone, the
    rows are the board's means.

    Backward makes the tiles again. They are 2.8 times the size of the board, which the layer before
    keeps in any case.
    """

    def __init__(self, space: TileSpace) -> None:
        self.space = space

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        board, kernel, *side = inputs
        self.board, self.kernel = contiguous(board), transform_kernel(contiguous(kernel))
        self.pools, added = len(side) == 1, None
        if side:
            self.matrix, self.share = side[0], board.dtype.type(1 / SQUARES)
            self.rows = _over_squares(self.board) * self.share if self.pools else side[1]
            added = self.rows.dot(self.matrix)
        return (OUTPUT.to_board(self._products(self._tiles(0), self.kernel), added),)

    def backward_accumulate(
        self, wanted: tuple[int, ...], output_grads: tuple[Any], earlier: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """What a skip connection gave the board is added within the last transform."""
        grad, before = contiguous(output_grads[0].array), dict(zip(wanted, earlier, strict=True))
        tile_grad = OUTPUT.to_tiles(grad, self.space.tiles(0, grad, grad.shape[3]))
        grads, mean_grad = {}, None
        if len(self.inputs) > 2:
            added_grad = _over_squares(grad)
            grads[2] = self.rows.T.dot(added_grad)
            if self.pools or 3 in wanted:
                grads[3] = added_grad.dot(self.matrix.T)
                mean_grad = grads[3] * self.share if self.pools else None
        if 0 in wanted:
            skipped = before.pop(0)
            addend = None if skipped is None else contiguous(skipped.array)
            products = self._products(tile_grad, self.kernel.swapaxes(1, 2))
            grads[0] = INPUT.to_board(products, mean_grad, addend)
        if 1 in wanted:
            grads[1] = self._kernel_grad(tile_grad)
        for index, other in before.items():
            if other is not None:
                grads[index] += other.array
        return tuple(chainer.Variable(grads[index]) for index in wanted)

    def _tiles(self, slot: int) -> Array:
        return INPUT.to_tiles(self.board, self.space.tiles(slot, self.board, self.board.shape[3]))

    def _products(self, tiles: Array, kernel: Array) -> Array:
        return batched_product(tiles, kernel, self.space.tiles(1, self.board, kernel.shape[2]))

    def _kernel_grad(self, tile_grad: Array) -> Array:
        parts, (_, inputs, outputs) = 25 * _GRADIENT_PARTS, self.kernel.shape
        tiles = self._tiles(1).reshape(parts, -1, inputs).swapaxes(1, 2)
        point_grads = blank(tile_grad, (parts, inputs, outputs))
        batched_product(tiles, tile_grad.reshape(parts, -1, outputs), point_grads)
        return kernel_gradient(point_grads)
