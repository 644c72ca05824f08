"""A network's first layer, computed from the packed bits of a position without unpacking them.

About one input in twenty is set, so each set bit adds its plane's nine taps to the squares around
it. That happens a panel at a time, on a *frame*: a board with a border, which takes the taps that
fall outside.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.jit.wide import WIDTH, Wide, load, multiply_add, spread, store
from kifumill_core.network.cpu.arrays import (
    Floats,
    blank,
    flat,
    flat_copy,
    whole_panels,
    widened,
    zeros,
)
from kifumill_core.network.layers import SQUARES
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_OFFSET, PLANE_BYTES

Words = NDArray[np.int64]
Offsets = NDArray[np.int32]

FRAME = 12 * 11 * WIDTH
"""Items in a frame: 11 x 11 squares, and a twelfth file that takes a plane's 7 spare bits."""
FILTERS = BOARD_PLANES * 9 * WIDTH
"""The taps of one panel."""
_BITS, _PLANE_BITS = 8 * HAND_OFFSET, 8 * PLANE_BYTES
new_offsets = stack_array(types.int32, _BITS)
_new_frame = stack_array(types.float32, FRAME)


def words_of(features: NDArray[np.uint8]) -> Words:
    """Packed positions, a row each, in words of 64 bits."""
    return np.require(features, np.uint8, ["C", "W"]).view(np.int64)


def filter_panels(taps: Floats) -> Floats:
    """A kernel of (3, 3, 62, out) as (panels, 62, 3, 3, 16), turned round."""
    by_panel = widened(taps[::-1, ::-1], 3).reshape(3, 3, BOARD_PLANES, -1, WIDTH)
    return by_panel.transpose(3, 2, 0, 1, 4)


class FirstLayer:
    """A 3x3 convolution of the board's planes, plus a 1x1 one of the hands' planes and a bias."""

    def __init__(self, taps: Floats, hands: Floats, bias: Floats, rows: int) -> None:
        """Weights of (3, 3, 62, out), (hand planes, out) and (out,), for at most `rows` at once."""
        weights = filter_panels(taps), widened(hands, 1), widened(bias, 0)
        self._weights, self._outputs = tuple(map(flat_copy, weights)), len(bias)
        self._boards = blank((rows, 9, 9, whole_panels(len(bias))))

    def __call__(self, features: NDArray[np.uint8]) -> Floats:
        """Boards of (rows, 9, 9, out), which last until the next call."""
        filters, hands, biases = self._weights
        _convolve(words_of(features), filters, hands, biases, flat(self._boards))
        return self._boards[: len(features), ..., : self._outputs]


def convolve_bits(features: NDArray[np.uint8], taps: Floats) -> Floats:
    """The convolution of the board's planes alone, as new boards of (batch, 9, 9, out)."""
    bias = zeros(taps.shape[3])
    return FirstLayer(taps, bias[None][:0], bias, len(features))(features)


def filter_gradient(features: NDArray[np.uint8], result_grads: Floats) -> Floats:
    """The gradient of the `taps` that gave those results."""
    grads = widened(result_grads, 3)
    filters = zeros(grads.shape[3] // WIDTH * FILTERS)
    _add_gradient(words_of(features), flat(grads), filters, grads.shape[3])
    taps = filters.reshape(-1, BOARD_PLANES, 3, 3, WIDTH).transpose(2, 3, 1, 0, 4)
    return taps.reshape(3, 3, BOARD_PLANES, -1)[::-1, ::-1, :, : result_grads.shape[3]]


@inline
def framed(square: int) -> int:
    """Where a square lies in a frame."""
    return (square + 2 * (square // 9) + 12) * WIDTH


_CORNERS = np.tile([(s + 2 * (s // 9)) * WIDTH for s in range(_PLANE_BITS)], BOARD_PLANES)
_PLACES = np.stack([_CORNERS, np.arange(_BITS) // _PLANE_BITS * 9 * WIDTH], 1).astype(np.int16)


@routine
def list_bits(words: Words, corners: Offsets, planes: Offsets) -> int:
    """For each set bit, where its taps begin in a frame and in the filters. Gives their number."""
    count = np.uint64(0)
    for index in range(_BITS // 64 + 1):
        word = words[index] if index < _BITS // 64 else words[index] & (1 << _BITS % 64) - 1
        while word:
            bit = np.uint64(64 * index + trailing_zeros(word))
            corners[count], planes[count] = _PLACES[bit, 0], _PLACES[bit, 1]
            count, word = count + np.uint64(1), word & word - 1
    return signed(count)


@inline
def _add_taps(target: Any, to: int, width: int, source: Any, at: int, source_width: int) -> None:
    for file in range(3):
        for rank in range(3):
            here, there = to + (file * width + rank) * WIDTH, (file * source_width + rank) * WIDTH
            store(target, here, load(target, here) + load(source, at + there))


@routine
def fill_frame(
    frame: Any, corners: Offsets, planes: Offsets, count: int, filters: Any, panel: int
) -> None:
    """One panel of the convolution of the bits that `list_bits` found."""
    for index in range(FRAME):
        frame[index] = 0
    for bit in range(count):
        _add_taps(frame, corners[bit], 11, filters, panel * FILTERS + planes[bit], 3)


@inline
def hand_sums(words: Words, hands: Floats, biases: Floats, channels: int, channel: int) -> Wide:
    """What the bias and the hands add to every square, for the panel that begins at `channel`."""
    sums = load(biases, channel)
    for plane in range(len(hands) // channels):
        is_set = words[_BITS + plane >> 6] >> (_BITS + plane & 63) & 1
        sums = multiply_add(spread(float(is_set)), load(hands, plane * channels + channel), sums)
    return sums


@kernel
def _convolve(words: Words, filters: Floats, hands: Floats, biases: Floats, result: Floats) -> None:
    corners, planes, frame, channels = new_offsets(), new_offsets(), _new_frame(), len(biases)
    for row in range(len(words)):
        count = list_bits(words[row], corners, planes)
        for channel in range(0, channels, WIDTH):
            fill_frame(frame, corners, planes, count, filters, channel // WIDTH)
            shared = hand_sums(words[row], hands, biases, channels, channel)
            for square in range(SQUARES):
                to = (row * SQUARES + square) * channels + channel
                store(result, to, load(frame, framed(square)) + shared)


@kernel
def _add_gradient(words: Words, grads: Floats, filters: Floats, channels: int) -> None:
    corners, planes, frame = new_offsets(), new_offsets(), _new_frame()
    for index in range(FRAME):
        frame[index] = 0
    for row in range(len(words)):
        count = list_bits(words[row], corners, planes)
        for panel in range(channels // WIDTH):
            for square in range(SQUARES):
                at = (row * SQUARES + square) * channels + panel * WIDTH
                store(frame, framed(square), load(grads, at))
            for bit in range(count):
                _add_taps(filters, panel * FILTERS + planes[bit], 3, frame, corners[bit], 11)
