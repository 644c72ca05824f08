"""The whole network for one position at a time, so that its boards stay in the nearest cache.

Boards are float32. Before each 3x3 convolution a board is cut into `_LEVELS` steps up to its own
largest item, and goes through Winograd's transform and the products in integers.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.core import types

from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.jit.wide import (
    WIDTH,
    Wide,
    add_pair_products,
    has_wide_registers,
    largest,
    load,
    maximum,
    multiply_add,
    no_sums,
    spread,
    spread_item,
    store,
    to_floats,
    to_shorts,
    total,
)
from kifumill_core.network.cpu.arrays import Floats, Shorts, flat_copy, zeros
from kifumill_core.network.cpu.packing import LARGEST_SHORT, Packed
from kifumill_core.network.cpu.products import multiply
from kifumill_core.network.cpu.stem import (
    FRAME,
    Words,
    fill_frame,
    framed,
    hand_sums,
    list_bits,
    new_offsets,
    words_of,
)
from kifumill_core.network.cpu.tiles import (
    GROWTH,
    MIDDLE,
    POINTS,
    TILES,
    gather_board,
    spread_board,
)
from kifumill_core.network.layers import SQUARES
from kifumill_core.shogi.leaves import Leaves

_LEVELS = LARGEST_SHORT // GROWTH
_EVEN_SQUARES = SQUARES + 1
_AT_ONCE = TILES if has_wide_registers() else 5
"""The tiles whose sums fit in the registers."""
_new_frame = stack_array(types.int16, FRAME)
_new_short_middle = stack_array(types.int16, MIDDLE)
_new_middle = stack_array(types.float32, MIDDLE)
_new_products = stack_array(types.float32, POINTS * TILES * WIDTH)


class _Scratch(NamedTuple):
    trunk: Floats
    branch: Floats
    levels: Shorts
    tiles: Shorts  # (25, panels, 9, 16)
    inputs: Floats  # of `_add_product`
    sums: Floats


class CompiledModel:
    """Runs the network that `pack_network` has packed. One thread at a time uses it."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        packed = {name: flat_copy(array, array.dtype.type) for name, array in arrays.items()}
        self._network = network = Packed(**packed)
        channels, units = len(network.filter_scales), len(network.hidden_biases)
        board = _EVEN_SQUARES * channels
        self._scratch = _Scratch(
            zeros(board),
            zeros(board),
            zeros(board, np.int16),
            zeros(POINTS * TILES * channels, np.int16),
            zeros(max(channels, len(network.hidden) // units)),
            zeros(max(channels, units)),
        )

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        _evaluate(self._network, self._scratch, words_of(leaves.features), leaves, rows)


@routine
def _add_product(inputs: Floats, count: int, matrix: Floats, outputs: int, sums: Floats) -> None:
    for output in range(0, outputs, WIDTH):
        panel = load(sums, output)
        for index in range(count):
            row = load(matrix, index * outputs + output)
            panel = multiply_add(spread_item(inputs, index), row, panel)
        store(sums, output, panel)


@inline
def _copy(source: Floats, start: int, count: int, target: Floats) -> None:
    for index in range(0, count, WIDTH):
        store(target, index, load(source, start + index))


@inline
def _run_stem(network: Packed, scratch: _Scratch, words: Words) -> float:
    """Fill the trunk. Gives its largest item."""
    channels, frame = len(network.filter_scales), _new_frame()
    corners, planes = new_offsets(), new_offsets()
    count = list_bits(words, corners, planes)
    top = zero = spread(0.0)
    for channel in range(0, channels, WIDTH):
        fill_frame(frame, corners, planes, count, network.filters, channel // WIDTH)
        scale = load(network.filter_scales, channel)
        bias = hand_sums(words, network.hands, network.biases, channels, channel)
        for square in range(SQUARES):
            items = maximum(multiply_add(to_floats(load(frame, framed(square))), scale, bias), zero)
            store(scratch.trunk, square * channels + channel, items)
            top = maximum(items, top)
    return largest(top)


@inline
def _multiply_tiles(
    tiles: Shorts,
    at: int,
    channels: int,
    kernels: Shorts,
    start: int,
    scale: Wide,
    products: Floats,
    to: int,
    count: int,
) -> None:
    """One point of four, five or nine tiles, in registers."""
    a = b = c = d = e = f = g = h = i = no_sums()
    for channel in range(0, channels, WIDTH):
        for pair in range(0, WIDTH, 2):
            here, there = at + channel * TILES + pair, start + (channel + pair) * WIDTH
            a = add_pair_products(a, tiles, here, kernels, there)
            b = add_pair_products(b, tiles, here + WIDTH, kernels, there)
            c = add_pair_products(c, tiles, here + 2 * WIDTH, kernels, there)
            d = add_pair_products(d, tiles, here + 3 * WIDTH, kernels, there)
            if count > 4:
                e = add_pair_products(e, tiles, here + 4 * WIDTH, kernels, there)
            if count > 5:
                f = add_pair_products(f, tiles, here + 5 * WIDTH, kernels, there)
                g = add_pair_products(g, tiles, here + 6 * WIDTH, kernels, there)
                h = add_pair_products(h, tiles, here + 7 * WIDTH, kernels, there)
                i = add_pair_products(i, tiles, here + 8 * WIDTH, kernels, there)
    store(products, to, to_floats(a) * scale)
    store(products, to + WIDTH, to_floats(b) * scale)
    store(products, to + 2 * WIDTH, to_floats(c) * scale)
    store(products, to + 3 * WIDTH, to_floats(d) * scale)
    if count > 4:
        store(products, to + 4 * WIDTH, to_floats(e) * scale)
    if count > 5:
        store(products, to + 5 * WIDTH, to_floats(f) * scale)
        store(products, to + 6 * WIDTH, to_floats(g) * scale)
        store(products, to + 7 * WIDTH, to_floats(h) * scale)
        store(products, to + 8 * WIDTH, to_floats(i) * scale)


@routine
def _convolve(network: Packed, scratch: _Scratch, layer: int, source: Floats, top: float) -> None:
    """Fill the branch with a convolution of `source`, which may be the branch itself."""
    channels, tiles, kernels = len(network.filter_scales), scratch.tiles, network.kernels
    step = max(top, 1e-20) / _LEVELS
    steps, half = spread(1 / step), spread(0.5)
    for index in range(0, SQUARES * channels, WIDTH):
        store(scratch.levels, index, to_shorts(multiply_add(load(source, index), steps, half)))
    short_middle, middle, products = _new_short_middle(), _new_middle(), _new_products()
    for channel in range(0, channels, WIDTH):
        at, step_of_points = channel * TILES, TILES * channels
        spread_board(
            scratch.levels, channel, channels, short_middle, tiles, at, step_of_points, WIDTH
        )
    for channel in range(0, channels, WIDTH):
        for point in range(POINTS):
            panel = (layer * channels + channel) * POINTS + point * WIDTH
            scale, start = load(network.kernel_scales, panel) * spread(step), panel * channels
            at, to = point * TILES * channels, point * TILES * WIDTH
            _multiply_tiles(tiles, at, channels, kernels, start, scale, products, to, _AT_ONCE)
            if _AT_ONCE < TILES:
                at, to = at + 5 * WIDTH, to + 5 * WIDTH
                _multiply_tiles(tiles, at, channels, kernels, start, scale, products, to, 4)
        gather_board(products, 0, TILES * WIDTH, middle, scratch.branch, channel, channels)


@inline
def _activate(scratch: _Scratch, channels: int, joins: bool) -> float:
    """ReLU of the branch plus its bias, and if it `joins` plus the trunk. Gives the largest."""
    top = zero = spread(0.0)
    for channel in range(0, channels, WIDTH):
        bias = load(scratch.sums, channel)
        for index in range(channel, SQUARES * channels, channels):
            items = load(scratch.branch, index) + bias
            if joins:
                items = items + load(scratch.trunk, index)
            items = maximum(items, zero)
            store(scratch.trunk if joins else scratch.branch, index, items)
            top = maximum(items, top)
    return largest(top)


@inline
def _sum_squares(board: Floats, channels: int, sums: Floats) -> None:
    for channel in range(0, channels, WIDTH):
        panel = spread(0.0)
        for index in range(channel, SQUARES * channels, channels):
            panel = panel + load(board, index)
        store(sums, channel, panel)


@inline
def _run_blocks(network: Packed, scratch: _Scratch, top: float) -> None:
    channels = len(network.filter_scales)
    for block, pool_start in enumerate(network.pool_starts):
        _copy(network.biases, (2 * block + 1) * channels, channels, scratch.sums)
        if pool_start >= 0:
            _sum_squares(scratch.trunk, channels, scratch.inputs)
            _add_product(
                scratch.inputs, channels, network.pools[pool_start:], channels, scratch.sums
            )
        _convolve(network, scratch, 2 * block, scratch.trunk, top)
        _convolve(
            network, scratch, 2 * block + 1, scratch.branch, _activate(scratch, channels, False)
        )
        _copy(network.biases, (2 * block + 2) * channels, channels, scratch.sums)
        top = _activate(scratch, channels, True)


@inline
def _logit(network: Packed, trunk: Floats, label: int) -> float:
    channels, sums = len(network.filter_scales), spread(0.0)
    plane, square = label // SQUARES * channels, label % SQUARES * channels
    for channel in range(0, channels, WIDTH):
        weights = load(network.policy, plane + channel)
        sums = multiply_add(load(trunk, square + channel), weights, sums)
    return total(sums) + network.policy_biases[label]


@inline
def _read_planes(network: Packed, scratch: _Scratch, count: int) -> None:
    """Fill in the `count` inputs of the value's hidden layer."""
    channels, is_pooled = len(network.filter_scales), network.is_pooled[0]
    planes = count if is_pooled else count // SQUARES
    left = scratch.trunk, signed(0), channels, signed(1)
    for first in range(0, planes, WIDTH):
        right, out = (network.value, first * channels), (scratch.branch, signed(0))
        multiply(left, right, out, _EVEN_SQUARES, channels, False)
        biases = load(network.value_biases, first)
        sums = zero = spread(0.0)
        for index in range(0, SQUARES * WIDTH, WIDTH):
            items = maximum(load(scratch.branch, index) + biases, zero)
            store(scratch.branch, index, items)
            sums = sums + items
        if is_pooled:
            store(scratch.inputs, first, sums)
            continue
        for plane in range(first, min(first + WIDTH, planes)):
            for square in range(SQUARES):
                item = scratch.branch[square * WIDTH + plane - first]
                scratch.inputs[plane * SQUARES + square] = item


@inline
def _value(network: Packed, scratch: _Scratch) -> float:
    units = len(network.hidden_biases)
    count = len(network.hidden) // units
    _read_planes(network, scratch, count)
    _copy(network.hidden_biases, 0, units, scratch.sums)
    _add_product(scratch.inputs, count, network.hidden, units, scratch.sums)
    sums = zero = spread(0.0)
    for unit in range(0, units, WIDTH):
        hidden = maximum(load(scratch.sums, unit), zero)
        sums = multiply_add(hidden, load(network.outcome, unit), sums)
    return 1 / (1 + math.exp(-total(sums) - network.outcome_bias[0]))


@kernel
def _evaluate(network: Packed, scratch: _Scratch, words: Words, leaves: Leaves, rows: int) -> None:
    for row in range(rows):
        top = _run_stem(network, scratch, words[row])
        _run_blocks(network, scratch, top)
        for move in range(leaves.offsets[row], leaves.offsets[row + 1]):
            leaves.logits[move] = _logit(network, scratch.trunk, leaves.labels[move])
        leaves.values[row] = _value(network, scratch)
