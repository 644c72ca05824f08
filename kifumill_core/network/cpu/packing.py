"""A network's folded weights in the form that the compiled pass reads.

Each group of integers has a float scale, chosen so that no input can overflow the sum that the
group goes into. So no positions are needed to calibrate them.

The pass runs one form of network: a stem, residual blocks of two 3x3 convolutions with or without
pooling, a policy of one layer and a value that is pooled or flat. Names, sizes and the blocks that
pool come from the network's description, and a description of any other form is declined.
"""

from typing import NamedTuple

import numpy as np

from kifumill_core.jit.wide import WIDTH
from kifumill_core.network.cpu.arrays import Floats, Shorts, widened
from kifumill_core.network.cpu.convolution import kernel_panels
from kifumill_core.network.cpu.stem import filter_panels
from kifumill_core.network.cpu.tiles import POINTS
from kifumill_core.network.description import network_of
from kifumill_core.network.layers import (
    BOARD,
    SQUARES,
    Attention,
    Convolution,
    Dense,
    Layer,
    Means,
    Planes,
)
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.leaves import BOARD_PLANES
from kifumill_core.system.errors import KifumillError

LARGEST_SHORT = 2**15 - 1
_ANY_VALUE = {"name", "inputs", "outputs", "planes", "gain", "gamma"}
"""Fields of a layer that do not change what the pass must do with its weights."""


class Packed(NamedTuple):
    """Flat arrays, with channels in whole panels. A matrix is (in, out) unless noted."""

    filters: Shorts  # as `filter_panels` gives them
    filter_scales: Floats  # (channels,)
    hands: Floats
    kernels: Shorts  # (convolutions, panels, 25, pairs of inputs, 16, 2)
    kernel_scales: Floats  # (convolutions, panels, 25, 16)
    biases: Floats  # (1 + convolutions, channels), the stem's first
    pools: Floats  # a matrix for each block that pools
    pool_starts: np.ndarray  # int64 (blocks,): where the block's matrix begins, or -1 for none
    policy: Floats  # (27, channels)
    policy_biases: Floats
    value: Floats  # (panels, channels, 16)
    value_biases: Floats
    is_pooled: np.ndarray  # bool (1,)
    hidden: Floats  # its inputs are the value's planes one after another, or if pooled their sums
    hidden_biases: Floats
    outcome: Floats
    outcome_bias: Floats


def pack_network(folded: Weights) -> dict[str, np.ndarray]:
    """The fields of a `Packed`. Raises if the pass would not compute just what the network does."""
    (stem, *trunk, policy, value, hidden, outcome), is_pooled = _runnable_layers(folded)

    def weights(layer: Layer, part: str = "W") -> Floats:
        return folded[f"{layer.name}/{part}"]

    assert stem.side
    filters, filter_scales = _integer_filters(weights(stem))
    kernels, scales = zip(*(_integer_kernel(weights(each)) for each in trunk), strict=True)
    pools = [widened(folded[each.side.matrix], 0, 1) / SQUARES for each in trunk if each.side]
    pooled = np.array([each.side is not None for each in trunk[::2]])
    planes = widened(weights(value), 0, 1)
    matrix = widened(weights(hidden), 0) / SQUARES if is_pooled else weights(hidden)
    arrays: dict[str, np.ndarray] = {
        "filters": filters,
        "filter_scales": filter_scales,
        "hands": widened(folded[stem.side.matrix], 1),
        "kernels": np.stack(kernels),
        "kernel_scales": np.stack(scales),
        "biases": np.stack([widened(weights(each, "b"), 0) for each in (stem, *trunk)]),
        "pools": np.array(pools, np.float32),
        "pool_starts": np.where(pooled, (pooled.cumsum() - 1) * len(planes) ** 2, -1),
        "policy": widened(weights(policy), 0).T,
        "policy_biases": weights(policy, "b"),
        "value": planes.reshape(len(planes), -1, WIDTH).swapaxes(0, 1),
        "value_biases": widened(weights(value, "b"), 0),
        "is_pooled": np.array(is_pooled),
        "hidden": widened(matrix, 1),
        "hidden_biases": widened(weights(hidden, "b"), 0),
        "outcome": widened(weights(outcome), 0),
        "outcome_bias": weights(outcome, "b"),
    }
    return {name: array.ravel() for name, array in arrays.items()}


def _runnable_layers(folded: Weights) -> tuple[list[Layer], bool]:
    """The policy's and the value's layers that have weights, and whether the value is pooled."""
    network = network_of(folded)
    if network.history_units:
        raise KifumillError("the kernels have no LSTM")
    if any(isinstance(layer, Attention) for layer in network.layers):
        raise KifumillError("the kernels have no attention")
    known = {f"{each.name}/{part}" for each in network.layers for part in "Wb"}
    known |= {each.side.matrix for each in network.layers if each.side}
    if unknown := folded.keys() - known:
        raise KifumillError(f"the kernels do not know the weights {min(unknown)}")
    layers = network.layers_of(("policy", "value"))
    means = layers.pop(-3) if isinstance(layers[-3], Means) else None
    stem, *trunk, policy, value, hidden, outcome = layers
    _require(stem, Convolution, source=BOARD, side="hands")
    last, width = stem.name, stem.outputs
    for first, second in zip(trunk[::2], trunk[1::2], strict=False):
        _require(first, Convolution, source=last, outputs=width, side=first.side and "mean")
        _require(second, Convolution, source=first.name, skip=last)
        last = second.name
    _require(policy, Planes, source=last)
    _require(value, Convolution, source=last, size=1)
    if means:
        _require(means, Means, source=value.name)
    _require(hidden, Dense, source=(means or value).name, relu=True)
    _require(outcome, Dense, source=hidden.name)
    return layers, means is not None


def _require(layer: Layer, kind: type[Layer], **wanted: object) -> None:
    """Raise unless the layer is of this kind, with these fields and the others at their defaults.

    A side input is given by its `rows`.
    """
    found = layer._asdict() | {"side": layer.side and layer.side.rows}
    defaults = {key: kind._field_defaults.get(key) for key in found.keys() - _ANY_VALUE}
    if type(layer) is not kind or found != found | defaults | wanted:
        raise KifumillError(f"the kernels cannot run the layer {layer.name}")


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
