"""The network's weights as plain arrays, named `layer/part`.

    stem      3x3 convolution of input1, plus `hand`: a 1x1 convolution of input2
    blockNa   3x3 convolution, plus with global pooling `pool` times the mean of its input
    blockNb   3x3 convolution, plus the block's input
    policy    1x1 convolution to 27 planes, plus one bias for each label
    value     1x1 convolution, then the dense layers `hidden` and `outcome`
    history   optional: an embedding `moves` and an LSTM, whose state adds to the policy logits
              and to `hidden`. `W` and `R` are (4, out, in), in Chainer's order of gates i, f, c, o

Kernels are (rows, columns, in, out) and matrices (in, out). The stem, the blocks and `value` end
in batch norm and ReLU. Folding replaces each batch norm by a scaled `W` and a bias `b`.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]

SQUARES = 81
POLICY_PLANES = 27
NORM_EPSILON = 1e-5
NORM_DECAY = 0.9
"""What a step keeps of the running mean and variance."""
NORM_PARTS = ("gamma", "beta", "mean", "variance")
STATISTICS = ("mean", "variance")
"""The parts that are averaged from the data, not learned by gradient."""


def count_blocks(weights: Collection[str]) -> int:
    return sum(name.startswith("block") and name.endswith("a/W") for name in weights)


def reads_history(weights: Collection[str]) -> bool:
    return "history/moves" in weights


def fold_norms(weights: Weights) -> Weights:
    """The same function at inference, without batch norm."""
    folded = {name: array for name, array in weights.items() if not name.endswith(NORM_PARTS)}
    for layer in [name.removesuffix("/gamma") for name in weights if name.endswith("/gamma")]:
        gamma, beta, mean, variance = (weights[f"{layer}/{part}"] for part in NORM_PARTS)
        scale = gamma / np.sqrt(variance + NORM_EPSILON)
        folded[f"{layer}/W"] = weights[f"{layer}/W"] * scale
        folded[f"{layer}/b"] = beta - mean * scale
        side = "hand/W" if layer == "stem" else f"{layer}/pool"
        if side in weights:
            folded[side] = weights[side] * scale
    return folded
