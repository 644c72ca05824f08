"""A padded 3x3 convolution in float32, and its kernel's gradient.

Boards are (batch, 9, 9, channels), and kernels (3, 3, in, out). A few boards at a time go through
every step, so that their tiles never leave the cache.
"""

from numba.core import types

from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.jit.wide import WIDTH
from kifumill_core.network.cpu.arrays import (
    Floats,
    blank,
    flat,
    flat_copy,
    whole_panels,
    widened,
    zeros,
)
from kifumill_core.network.cpu.products import multiply
from kifumill_core.network.cpu.tiles import (
    KERNEL_POINTS,
    MIDDLE,
    POINTS,
    TILES,
    gather_board,
    spread_board,
    spread_gradient,
)
from kifumill_core.network.layers import SQUARES

_BOARDS = 4
_ROWS = _BOARDS * TILES
_PANEL_STEP = (_ROWS + 1) * WIDTH
"""Between two points of one panel. The spare row keeps them out of each other's cache sets."""
_new_middle = stack_array(types.float32, MIDDLE)


def kernel_panels(taps: Floats) -> Floats:
    """A kernel as (panels, 25, in, 16), flat."""
    taps = widened(taps, 2, 3)
    points = (KERNEL_POINTS @ taps.reshape(9, -1)).reshape(POINTS, taps.shape[2], -1, WIDTH)
    return flat_copy(points.transpose(2, 0, 1, 3))


def convolve(boards: Floats, panels: Floats, outputs: int) -> Floats:
    """By a result of `kernel_panels` for so many `outputs`."""
    boards = widened(boards, 3)
    result = blank((len(boards), 9, 9, whole_panels(outputs)))
    sizes = len(boards), boards.shape[3], result.shape[3]
    _convolve(flat(boards), panels, flat(result), *sizes, *_scratch(boards.shape[3]))
    return result[..., :outputs]


def kernel_gradient(boards: Floats, result_grads: Floats) -> Floats:
    """The gradient of the kernel that gave those results."""
    inputs, outputs = boards.shape[3], result_grads.shape[3]
    boards, result_grads = widened(boards, 3), widened(result_grads, 3)
    sizes = len(boards), boards.shape[3], result_grads.shape[3]
    panels = zeros(POINTS * sizes[1] * sizes[2])
    _add_gradient(flat(boards), flat(result_grads), panels, *sizes, *_scratch(sizes[1]))
    taps = (KERNEL_POINTS.T @ panels.reshape(-1, POINTS, sizes[1] * WIDTH)).reshape(
        -1, 3, 3, sizes[1], WIDTH
    )
    return taps.transpose(1, 2, 3, 0, 4).reshape(3, 3, *sizes[1:])[..., :inputs, :outputs]


def _scratch(inputs: int) -> tuple[Floats, Floats]:
    return zeros(POINTS * (_ROWS * inputs + WIDTH)), blank((POINTS * _PANEL_STEP,))


@inline
def _spread_boards(boards: Floats, first: int, count: int, inputs: int, tiles: Floats) -> None:
    middle, step = _new_middle(), len(tiles) // POINTS
    for board in range(count):
        for channel in range(0, inputs, WIDTH):
            start = (first + board) * SQUARES * inputs + channel
            at = board * TILES * inputs + channel
            spread_board(boards, start, inputs, middle, tiles, at, step, inputs)


@kernel
def _convolve(
    boards: Floats,
    panels: Floats,
    result: Floats,
    batch: int,
    inputs: int,
    outputs: int,
    tiles: Floats,
    products: Floats,
) -> None:
    middle, step = _new_middle(), len(tiles) // POINTS
    for first in range(0, batch, _BOARDS):
        count = min(_BOARDS, batch - first)
        _spread_boards(boards, first, count, inputs, tiles)
        for channel in range(0, outputs, WIDTH):
            for point in range(POINTS):
                left = tiles, point * step, inputs, signed(1)
                right = panels, (channel * POINTS + point * WIDTH) * inputs
                rows = count * TILES + count % 2
                multiply(left, right, (products, point * _PANEL_STEP), rows, inputs, False)
            for board in range(count):
                at, start = board * TILES * WIDTH, (first + board) * SQUARES * outputs + channel
                gather_board(products, at, _PANEL_STEP, middle, result, start, outputs)


@kernel
def _add_gradient(
    boards: Floats,
    grads: Floats,
    panels: Floats,
    batch: int,
    inputs: int,
    outputs: int,
    tiles: Floats,
    grad_tiles: Floats,
) -> None:
    middle, step = _new_middle(), len(tiles) // POINTS
    for first in range(0, batch, _BOARDS):
        count = min(_BOARDS, batch - first)
        _spread_boards(boards, first, count, inputs, tiles)
        for channel in range(0, outputs, WIDTH):
            for board in range(count):
                at, start = board * TILES * WIDTH, (first + board) * SQUARES * outputs + channel
                spread_gradient(grads, start, outputs, middle, grad_tiles, at, _PANEL_STEP)
            for point in range(POINTS):
                left = tiles, point * step, signed(1), inputs
                out = panels, (channel * POINTS + point * WIDTH) * inputs
                multiply(left, (grad_tiles, point * _PANEL_STEP), out, inputs, count * TILES, True)
