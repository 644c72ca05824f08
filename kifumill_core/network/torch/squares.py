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
from triton.tools.tensor_descriptor import TensorDescriptor

from kifumill_core.network.torch.convolution import Geometry, Levels

_LEAST_SIDE = 16
"""Of a product on the tensor cores."""


class Tiling(NamedTuple):
    """What one program takes on. The first four are powers of two."""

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
    """The same as `plain`, NaN included, in fp16."""
    y, _ = levels_by_triton(x, kernel, bias, skip, how, relu, Levels(None, None, floats=True))
    assert y is not None
    return y


def levels_by_triton(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    how: Geometry,
    relu: bool,
    levels: Levels,
) -> tuple[Tensor | None, Tensor | None]:
    """The same as `plain_levels`."""
    (boards, inputs, *board), (outputs, _, *sides), reach = x.shape, kernel.shape, how[1][0]
    if not (
        x.dtype in (torch.float16, torch.int8)
        and (board, sides) == ([9, 9], [2 * reach + 1] * 2)
        and how == ([1, 1], [reach, reach], [1, 1])
        and reach <= 1
        and inputs % _LEAST_SIDE == 0
        and boards * 81 * max(inputs, outputs) < 2**31
    ):
        raise NotImplementedError

    def new_board(dtype: torch.dtype) -> Tensor:
        return x.new_empty(boards, 9, 9, outputs, dtype=dtype).permute(0, 3, 1, 2)

    def in_blocks(tensor: Tensor, rows: int) -> Tensor | TensorDescriptor:
        matrix = tensor.permute(0, 2, 3, 1).contiguous().view(len(tensor), -1)
        return TensorDescriptor.from_tensor(matrix, [rows, tiles.depth]) if bulk else matrix

    y = new_board(torch.float16) if levels.floats else None
    y_levels = None if levels.gain is None else new_board(torch.int8)
    skip = None if skip is None else skip.expand(boards, outputs, 9, 9)
    tiles = tiling(boards, inputs, outputs, x.element_size())
    width, bulk = tiles.outputs + tiles.more_outputs, copies_in_bulk(x.device)
    _convolve[triton.cdiv(outputs, width), triton.cdiv(boards, tiles.boards), 81](
        in_blocks(x, tiles.boards),
        in_blocks(kernel, tiles.outputs),
        in_blocks(kernel, tiles.more_outputs) if tiles.more_outputs else None,
        *(bias, skip, levels.scales, levels.gain, y, y_levels),
        *(_busiest_first(x.device), boards, *((0,) * 4 if skip is None else skip.stride())),
        *(inputs, outputs, reach, relu, bulk, *tiles[:4]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return y, y_levels


def tiling(boards: int, inputs: int, outputs: int, number_bytes: int) -> Tiling:
    """The fastest on Hopper. Two programs fit in a multiprocessor, so one hides the other's end."""
    depths = (size for size in (128, 64, 32, _LEAST_SIDE) if size * number_bytes <= 128)
    depth = next(size for size in depths if inputs % size == 0)
    stages = 3 if depth * number_bytes == 128 else 4
    if outputs % 192 == 0:
        return Tiling(64, 128, 64, depth, 4, stages)
    width = min(128, max(_LEAST_SIDE, triton.next_power_of_2(outputs)))
    if boards <= 128:
        return Tiling(64, width, 0, depth, 4, stages)
    return Tiling(128, width, 0, depth, 4 * number_bytes, stages)


def copies_in_bulk(device: torch.device) -> bool:
    """Whether the GPU has Hopper's engine for loading blocks, which makes the kernel 15% faster."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def _busiest_first(device: torch.device) -> Tensor:
    """The squares, with the edges and then the corners last, to fill the gaps at the end."""
    order = sorted(range(81), key=lambda square: sum(n in (0, 8) for n in divmod(square, 9)))
    return torch.tensor(order, dtype=torch.int32).to(device)


@triton.jit(do_not_specialize=["boards"])
def _convolve(
    x: tl.tensor,
    filters: tl.tensor,
    more_filters: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    y_levels: tl.tensor,
    squares: tl.tensor,
    boards: tl.tensor,
    skip_board: tl.tensor,
    skip_channel: tl.tensor,
    skip_file: tl.tensor,
    skip_rank: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REACH: tl.constexpr,
    RELU: tl.constexpr,
    BULK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    MORE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`x` has a row for each board, and `filters` one for each output."""
    SIDE: tl.constexpr = 2 * REACH + 1
    TAPS: tl.constexpr = SIDE * SIDE * INPUTS
    SUM: tl.constexpr = tl.float32 if scales is None else tl.int32
    square = tl.load(squares + tl.program_id(2))
    file, rank = square // 9, square % 9
    first_file, first_rank = tl.maximum(file - REACH, 0), tl.maximum(rank - REACH, 0)
    files = tl.minimum(file + REACH, 8) - first_file + 1
    steps_a_file = (tl.minimum(rank + REACH, 8) - first_rank + 1) * (INPUTS // DEPTH)
    first_input = (first_file * 9 + first_rank) * INPUTS
    first_weight = ((first_file - file + REACH) * SIDE + first_rank - rank + REACH) * INPUTS

    first_row, first = tl.program_id(1) * ROWS, tl.program_id(0) * (WIDTH + MORE)
    sums = tl.zeros((ROWS, WIDTH), SUM)
    if MORE:
        more_sums = tl.zeros((ROWS, MORE), SUM)
    for step in range(files * steps_a_file):
        line = (step >= steps_a_file).to(tl.int32) + (step >= 2 * steps_a_file).to(tl.int32)
        along = (step - line * steps_a_file) * DEPTH
        column = first_input + line * 9 * INPUTS + along
        planes = _block(x, first_row, column, boards, 81 * INPUTS, ROWS, DEPTH, BULK)
        weight = first_weight + line * SIDE * INPUTS + along
        weights = _block(filters, first, weight, OUTPUTS, TAPS, WIDTH, DEPTH, BULK)
        sums = tl.dot(planes, weights.T, sums, out_dtype=SUM)
        if MORE:
            others = _block(more_filters, first + WIDTH, weight, OUTPUTS, TAPS, MORE, DEPTH, BULK)
            more_sums = tl.dot(planes, others.T, more_sums, out_dtype=SUM)

    rows = (first_row + tl.arange(0, ROWS))[:, None]
    skip_rows = rows * skip_board + file * skip_file + rank * skip_rank
    places = square, rows < boards, (rows * 81 + square) * OUTPUTS, skip_rows
    channels = first + tl.arange(0, WIDTH)[None, :]
    _end(sums, channels, places, bias, skip, skip_channel, scales, gain, y, y_levels, OUTPUTS, RELU)
    if MORE:
        more = first + WIDTH + tl.arange(0, MORE)[None, :]
        _end(
            more_sums,
            more,
            places,
            bias,
            skip,
            skip_channel,
            scales,
            gain,
            y,
            y_levels,
            OUTPUTS,
            RELU,
        )


@triton.jit
def _block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    BULK: tl.constexpr,
) -> tl.tensor:
    """Rows past the end are zeros or repeats. What is made of them is not stored."""
    if BULK:
        block = matrix.load([row, column])
    else:
        starts = ((row + tl.arange(0, HEIGHT)) % rows)[:, None] * COLUMNS
        block = tl.load(matrix + starts + column + tl.arange(0, DEPTH)[None, :])
    return block


@triton.jit
def _end(
    sums: tl.tensor,
    channels: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    skip_channel: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    y_levels: tl.tensor,
    OUTPUTS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    square, is_board, y_rows, skip_rows = places
    is_channel = channels < OUTPUTS
    wanted, results = is_board & is_channel, sums.to(tl.float32)
    if scales is not None:
        results *= tl.load(scales + channels, is_channel)
        bias += square * OUTPUTS
    results += tl.load(bias + channels, is_channel)
    if skip is not None:
        results += tl.load(skip + skip_rows + channels * skip_channel, wanted)
    if RELU:
        results = tl.where(results < 0, 0.0, results)  # unlike a maximum, this keeps NaN
    if y is not None:
        tl.store(y + y_rows + channels, results.to(tl.float16), wanted)
    if gain is not None:
        levels = tl.minimum(results * tl.load(gain) + 0.5, 255.0).to(tl.int32) - 128
        tl.store(y_levels + y_rows + channels, levels.to(tl.int8), wanted)
