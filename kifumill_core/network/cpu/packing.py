"""A network's folded weights in the form that the compiled pass reads.

Each group of integers has a float scale, chosen so that no input can overflow the sum that the
group goes into. So no positions are needed to calibrate them.
"""

from typing import NamedTuple

import numpy as np

from kifumill_core.jit.wide import WIDTH
from kifumill_core.network.cpu.arrays import Floats, Shorts, widened
from kifumill_core.network.cpu.convolution import kernel_panels
from kifumill_core.network.cpu.stem import filter_panels
from kifumill_core.network.cpu.tiles import POINTS
from kifumill_core.network.description import settings_of
from kifumill_core.network.layers import SQUARES
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.leaves import BOARD_PLANES
from kifumill_core.system.errors import KifumillError

LARGEST_SHORT = 2**15 - 1


class Packed(NamedTuple):
    """Flat arrays, with channels in whole panels. A matrix is (in, out) unless noted."""

    filters: Shorts  # as `filter_panels` gives them
    filter_scales: Floats  # (channels,)
    hands: Floats
    kernels: Shorts  # (convolutions, panels, 25, pairs of inputs, 16, 2)
    kernel_scales: Floats  # (convolutions, panels, 25, 16)
    biases: Floats  # (1 + convolutions, channels), the stem's first
    pools: Floats  # a matrix for the last block and every second one before it, or none
    policy: Floats  # (27, channels)
    policy_biases: Floats
    value: Floats  # (panels, channels, 16)
    value_biases: Floats
    hidden: Floats  # its inputs are the value's planes, one after another
    hidden_biases: Floats
    outcome: Floats
    outcome_bias: Floats


def pack_network(folded: Weights) -> dict[str, np.ndarray]:
    """The fields of a `Packed`."""
    settings = settings_of(folded)
    if settings.history_units:
        raise KifumillError("the kernels have no LSTM")
    layers = [f"block{block}{half}" for block in range(settings.blocks) for half in "ab"]
    filters, filter_scales = _integer_filters(folded["stem/W"])
    kernels, scales = zip(*(_integer_kernel(folded[f"{each}/W"]) for each in layers), strict=True)
    pools = [folded[name] for each in layers if (name := f"{each}/pool") in folded]
    value = widened(folded["value/W"], 0, 1)
    arrays: dict[str, np.ndarray] = {
        "filters": filters,
        "filter_scales": filter_scales,
        "hands": widened(folded["hand/W"], 1),
        "kernels": np.stack(kernels),
        "kernel_scales": np.stack(scales),
        "biases": np.stack([widened(folded[f"{each}/b"], 0) for each in ("stem", *layers)]),
        "pools": np.array([widened(pool, 0, 1) / SQUARES for pool in pools], np.float32),
        "policy": widened(folded["policy/W"], 0).T,
        "policy_biases": folded["policy/b"],
        "value": value.reshape(len(value), -1, WIDTH).swapaxes(0, 1),
        "value_biases": widened(folded["value/b"], 0),
        "hidden": widened(folded["hidden/W"], 1),
        "hidden_biases": widened(folded["hidden/b"], 0),
        "outcome": widened(folded["outcome/W"], 0),
        "outcome_bias": folded["outcome/b"],
    }
    return {name: array.ravel() for name, array in arrays.items()}


def _rounded(weights: Floats, scales: Floats) -> Shorts:
    return np.rint(weights / np.maximum(scales, 1e-30)).astype(np.int16)


def _integer_filters(taps: Floats) -> tuple[Shorts, Floats]:
    """A square's sum fits 16 bits even if just the bits with weights of one sign are set."""
    filters, taps_axes = filter_panels(taps), (1, 2, 3)
    sums = [np.maximum(side, 0).sum(taps_axes, keepdims=True) for side in (filters, -filters)]
    scales = np.maximum(*sums) / (LARGEST_SHORT - 9 * BOARD_PLANES)
    return _rounded(filters, scales), scales


def _integer_kernel(taps: Floats) -> tuple[Shorts, Floats]:
    """A point's weights add up to under 2 ** 16, so their products with any int16 fit 32 bits."""
    inputs = widened(taps, 2).shape[2]
    points = kernel_panels(taps).reshape(-1, POINTS, inputs, WIDTH)
    sizes = np.abs(points)
    scales = np.maximum(
        sizes.sum(2, keepdims=True) / (2 * LARGEST_SHORT - inputs),
        sizes.max(2, keepdims=True) / (LARGEST_SHORT - 1),
    )
    return _rounded(points, scales).reshape(-1, 2, WIDTH).swapaxes(1, 2), scales
