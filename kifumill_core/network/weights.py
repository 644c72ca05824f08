"""The network's weights as plain arrays, named `layer/part`.

W                             a layer's kernel or matrix
gamma, beta, mean, variance   a convolution's batch norm
b                             a bias. Folding gives each convolution one, in place of its norm.
                              An attention layer's is between squares
history/moves                 the LSTM's embedding of (2188, units)
history/W, history/R          its matrices of (4, out, in), in Chainer's order: i, f, c, o
history/b                     its biases of (8, units): those of W, then those of R
"""

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.description import network_of
from kifumill_core.network.layers import MEAN_CENTRE, MEAN_SCALE, Convolution, Means

Weights = dict[str, NDArray[np.float32]]

NORM_EPSILON = 1e-5
NORM_DECAY = 0.9
"""What a step keeps of the running mean and variance."""
NORM_PARTS = ("gamma", "beta", "mean", "variance")
STATISTICS = ("mean", "variance")
"""The parts that are averaged from the data, not learned by gradient."""
VECTORS = ("/b", "/gamma", "/beta")
"""The learned parts that weight decay leaves alone."""
ONNX_GATES = [0, 3, 1, 2]
"""Where our LSTM has ONNX's gates i, o, f, c."""


def without_training_heads(weights: Weights) -> Weights:
    """The weights that a model holds."""
    layers = network_of(weights).training_layers()
    names = {layer.name for layer in layers} | {each.side.matrix for each in layers if each.side}
    return {
        name: array
        for name, array in weights.items()
        if names.isdisjoint((name, name.partition("/")[0]))
    }


def fold_norms(weights: Weights) -> Weights:
    """The same function at inference, without batch norm."""
    folded = dict(weights)
    for layer in network_of(weights).layers:
        if isinstance(layer, Convolution):
            fold_norm(folded, layer.name, *([layer.side.matrix] if layer.side else []))
    for name in _readers_of_means(weights):
        folded[f"{name}/W"] = matrix = MEAN_SCALE * weights[f"{name}/W"]
        folded[f"{name}/b"] = weights[f"{name}/b"] - MEAN_CENTRE * matrix.sum(0)
    return folded


def unfold_means(weights: Weights) -> None:
    """Undo what `fold_norms` does to the layers that read `Means`, with new arrays."""
    for name in _readers_of_means(weights):
        matrix = weights[f"{name}/W"]
        weights[f"{name}/b"] = weights[f"{name}/b"] + MEAN_CENTRE * matrix.sum(0)
        weights[f"{name}/W"] = matrix / MEAN_SCALE


def _readers_of_means(weights: Weights) -> list[str]:
    layers = network_of(weights).layers
    means = [layer.name for layer in layers if isinstance(layer, Means)]
    return [layer.name for layer in layers if layer.source in means]


def fold_norm(weights: Weights, layer: str, *sides: str) -> None:
    """Replace one batch norm by a bias, and new arrays for the kernel and matrices before it."""
    gamma, beta, mean, variance = (weights.pop(f"{layer}/{part}") for part in NORM_PARTS)
    scale = gamma / np.sqrt(variance + NORM_EPSILON)
    weights[f"{layer}/b"] = beta - mean * scale
    for name in (f"{layer}/W", *sides):
        weights[name] = weights[name] * scale
