"""A convolution of 9x9 boards in Triton, with its bias, skip connection and ReLU.

Each program works out one square for many boards. So all its rows have the same neighbours, and it
leaves out those beyond the edge, which a general convolution multiplies by zeros: 104 of a board's
729 products. With channels last, the neighbours in one file are a single run of memory.

Importing this module imports Triton, which PyTorch's CUDA builds bring.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kifumill_core.torch.convolution import Geometry

_LEAST_SIDE = 16
"""Of a product on the tensor cores."""


class Tiling(NamedTuple):
    """What one program takes on. Each size is a power of two."""

    boards: int
    outputs: int
    more_outputs: int
    """A second product on the same inputs, or 0. It makes 192 channels of 128 and 64."""
    depth: int
    """The input channels of one step."""
    warps: int
    stages: int
    """Steps that are being loaded or multiplied at once."""


def by_triton(
    x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry, relu: bool
) -> Tensor:
    """The same as `plain`, NaN included. `x` and `kernel` lie channels last."""
    (boards, inputs, *board), (outputs, _, *sides), reach = x.shape, kernel.shape, how[1][0]
    if not (
        x.dtype == torch.float16
        and (board, sides) == ([9, 9], [2 * reach + 1] * 2)
        and how == ([1, 1], [reach, reach], [1, 1])
        and reach <= 1
        and inputs % _LEAST_SIDE == 0
        and boards * 81 * max(inputs, outputs) < 2**31
    ):
        raise NotImplementedError
    y = x.new_empty(boards, 9, 9, outputs).permute(0, 3, 1, 2)
    added = y if skip is None else skip.expand(y.shape)
    tiles = tiling(boards, inputs, outputs, x.device)
    width = tiles.outputs + tiles.more_outputs
    _convolve[triton.cdiv(outputs, width), triton.cdiv(boards, tiles.boards), 81](
        *(x, kernel.contiguous(memory_format=torch.channels_last), bias, added, y),
        *(_busiest_first(x.device), boards, added.stride()),
        *(inputs, outputs, reach, skip is not None, relu, *tiles[:4]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return y


def tiling(boards: int, inputs: int, outputs: int, device: torch.device) -> Tiling:
    """The widest tile that divides the channels and fits in the GPU's shared memory."""
    depth = next(size for size in (64, 32, _LEAST_SIDE) if inputs % size == 0)
    if outputs % 192 == 0:
        widths = 128, 64
    elif outputs % 256 == 0:
        widths = 256, 0
    else:
        widths = min(128, max(_LEAST_SIDE, triton.next_power_of_2(outputs))), 0
    rows = 128 if boards > 128 else 64
    stage_bytes = 2 * depth * (rows + sum(widths))
    room = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
    return Tiling(rows, *widths, depth, rows // 16, min(4, (room - 1024) // stage_bytes))


@functools.cache
def _busiest_first(device: torch.device) -> Tensor:
    """The squares, with the edges and then the corners last, to fill the gaps at the end."""
    order = sorted(range(81), key=lambda square: sum(n in (0, 8) for n in divmod(square, 9)))
    return torch.tensor(order, dtype=torch.int32).to(device)


@triton.jit(do_not_specialize=["boards"])
def _convolve(
    x: tl.tensor,
    kernel: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    y: tl.tensor,
    squares: tl.tensor,
    boards: tl.tensor,
    skip_strides: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REACH: tl.constexpr,
    HAS_SKIP: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    MORE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = 2 * REACH + 1
    square = tl.load(squares + tl.program_id(2))
    file, rank = square // 9, square % 9
    first_file, first_rank = tl.maximum(file - REACH, 0), tl.maximum(rank - REACH, 0)
    files = tl.minimum(file + REACH, 8) - first_file + 1
    steps_a_file = (tl.minimum(rank + REACH, 8) - first_rank + 1) * (INPUTS // DEPTH)
    first_tap = (first_file - file + REACH) * SIDE + first_rank - rank + REACH

    # Rows and channels past the end wrap round, and are not stored.
    rows, depth = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    first = tl.program_id(0) * (WIDTH + MORE)
    x += ((rows % boards)[:, None] * 81 + first_file * 9 + first_rank) * INPUTS + depth
    kernel += first_tap * INPUTS + depth
    channels, sums = first + tl.arange(0, WIDTH), tl.zeros((ROWS, WIDTH), tl.float32)
    filters = kernel + (channels % OUTPUTS)[:, None] * (SIDE * SIDE * INPUTS)
    if MORE:
        more, more_sums = first + WIDTH + tl.arange(0, MORE), tl.zeros((ROWS, MORE), tl.float32)
        more_filters = kernel + (more % OUTPUTS)[:, None] * (SIDE * SIDE * INPUTS)
    for step in range(files * steps_a_file):
        line = (step >= steps_a_file).to(tl.int32) + (step >= 2 * steps_a_file).to(tl.int32)
        along = (step - line * steps_a_file) * DEPTH
        planes, tap = tl.load(x + line * 9 * INPUTS + along), line * SIDE * INPUTS + along
        sums = tl.dot(planes, tl.load(filters + tap).T, sums)
        if MORE:
            more_sums = tl.dot(planes, tl.load(more_filters + tap).T, more_sums)

    skip += rows[:, None] * skip_strides[0] + file * skip_strides[2] + rank * skip_strides[3]
    y += (rows[:, None] * 81 + square) * OUTPUTS
    ends = bias, skip, skip_strides[1], y, (rows < boards)[:, None]
    _finish(sums, channels[None, :], ends, OUTPUTS, HAS_SKIP, RELU)
    if MORE:
        _finish(more_sums, more[None, :], ends, OUTPUTS, HAS_SKIP, RELU)


@triton.jit
def _finish(
    sums: tl.tensor,
    channels: tl.tensor,
    ends: tl.tensor,
    OUTPUTS: tl.constexpr,
    HAS_SKIP: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    bias, skip, skip_stride, y, is_board = ends
    wanted = is_board & (channels < OUTPUTS)
    sums += tl.load(bias + channels, channels < OUTPUTS)
    if HAS_SKIP:
        sums += tl.load(skip + channels * skip_stride, wanted)
    if RELU:
        sums = tl.where(sums < 0, 0.0, sums)  # unlike a maximum, this keeps NaN
    tl.store(y + channels, sums.to(tl.float16), wanted)
