"""Winograd's F(3, 3) for one panel of one board, at the points 0, 1, -1, 2 and infinity.

A board is (9, 9, channels), and is 3x3 tiles of 3x3 squares. A tile becomes 25 *points*, which lie
`point_step` apart, and the nine tiles lie `tile_step` apart. The transforms only add and subtract,
so they are exact in integers. `middle` is scratch of `MIDDLE` items.
"""

from typing import Any

import numpy as np

from kifumill_core.jit import inline, routine
from kifumill_core.jit.wide import WIDTH, Wide, load, store

POINTS, TILES = 25, 9
_FILE = 15 * WIDTH
"""In `middle`, one file is three tiles of five points."""
MIDDLE = 9 * _FILE
GROWTH = 18
"""A point is at most this many times a board's largest item, if none is below 0."""

_LINE = np.array([[3, 0, 0], [-3, -3, -3], [-1, 1, -1], [1, 2, 4], [0, 0, 6]]) / 6
KERNEL_POINTS = np.kron(_LINE, _LINE).astype(np.float32)
"""(25, 9): takes a kernel's taps to its points."""


@inline
def _spread_tile(
    a: Wide, b: Wide, c: Wide, d: Wide, e: Wide, target: Any, at: int, step: int
) -> None:
    even, odd, rise, fall = a - c, d - b, d - c, b - c
    store(target, at, even + even + odd)
    store(target, at + step, rise - b - b)
    store(target, at + 2 * step, rise + fall + fall)
    store(target, at + 3 * step, odd)
    store(target, at + 4 * step, e - c - odd - odd)


@inline
def _spread_line(
    source: Any, start: int, stride: int, target: Any, at: int, point_step: int, tile_step: int
) -> None:
    a, b = load(source, start), load(source, start + stride)
    c, d = load(source, start + 2 * stride), load(source, start + 3 * stride)
    _spread_tile(a - a, a, b, c, d, target, at, point_step)
    e, f = load(source, start + 4 * stride), load(source, start + 5 * stride)
    g = load(source, start + 6 * stride)
    _spread_tile(c, d, e, f, g, target, at + tile_step, point_step)
    h, i = load(source, start + 7 * stride), load(source, start + 8 * stride)
    _spread_tile(f, g, h, i, i - i, target, at + 2 * tile_step, point_step)


@routine
def spread_board(
    board: Any,
    start: int,
    channels: int,
    middle: Any,
    tiles: Any,
    at: int,
    point_step: int,
    tile_step: int,
) -> None:
    """From a convolution's input to its points."""
    for file in range(9):
        first = start + 9 * file * channels
        _spread_line(board, first, channels, middle, file * _FILE, WIDTH, 5 * WIDTH)
    for tile in range(3):
        for point in range(5):
            first, to = (5 * tile + point) * WIDTH, at + point * point_step + tile * tile_step
            _spread_line(middle, first, _FILE, tiles, to, 5 * point_step, 3 * tile_step)


@inline
def _gather_tile(source: Any, at: int, step: int, target: Any, to: int, stride: int) -> None:
    b, c, d = load(source, at + step), load(source, at + 2 * step), load(source, at + 3 * step)
    both, twice = b + c, d + d
    store(target, to, load(source, at) + both + d)
    store(target, to + stride, b - c + twice)
    store(target, to + 2 * stride, (both + load(source, at + 4 * step)) + (twice + twice))


@routine
def gather_board(
    tiles: Any, at: int, point_step: int, middle: Any, board: Any, start: int, channels: int
) -> None:
    """From the products at each point to a convolution's output. Tiles lie a panel apart."""
    for point in range(5):
        for across in range(3):
            for down in range(3):
                first = at + point * point_step + (3 * across + down) * WIDTH
                to = 3 * across * _FILE + (5 * down + point) * WIDTH
                _gather_tile(tiles, first, 5 * point_step, middle, to, _FILE)
    for tile in range(27):
        _gather_tile(middle, 5 * tile * WIDTH, WIDTH, board, start + 3 * tile * channels, channels)


@inline
def _spread_three(source: Any, at: int, stride: int, target: Any, to: int, step: int) -> None:
    a, b, c = load(source, at), load(source, at + stride), load(source, at + 2 * stride)
    ends, half = a + c, b + c + c
    store(target, to, a)
    store(target, to + step, ends + b)
    store(target, to + 2 * step, ends - b)
    store(target, to + 3 * step, a + half + half)
    store(target, to + 4 * step, c)


@routine
def spread_gradient(
    board: Any, start: int, channels: int, middle: Any, tiles: Any, at: int, point_step: int
) -> None:
    """The transpose of `gather_board`."""
    for tile in range(27):
        _spread_three(board, start + 3 * tile * channels, channels, middle, 5 * tile * WIDTH, WIDTH)
    for point in range(5):
        for across in range(3):
            for down in range(3):
                first = 3 * across * _FILE + (5 * down + point) * WIDTH
                to = at + point * point_step + (3 * across + down) * WIDTH
                _spread_three(middle, first, _FILE, tiles, to, 5 * point_step)
