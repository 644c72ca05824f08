"""The random weights that a run starts from. Chainer is not needed."""

import math

import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.model.onnx_graph import to_onnx
from kifumill_core.model.weights import NORM_PARTS, POLICY_PLANES, SQUARES, Weights, fold_norms
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_PLANES, POLICY_LABELS

_HEAD_GAIN = 0.1
"""Small heads start the policy near uniform and the value near one half."""


def random_weights(settings: NetworkSettings, seed: int) -> Weights:
    """He-normal weights. Residual branches start small, so depth does not inflate the trunk."""
    rng = np.random.default_rng(seed)
    channels = settings.channels
    value_planes, hidden_units = max(2, channels // 8), max(32, channels)
    weights: Weights = {}

    def add(layer: str, *shape: int, gain: float = 1.0, part: str = "W") -> None:
        deviation = gain * math.sqrt(2 / math.prod(shape[:-1]))
        weights[f"{layer}/{part}"] = deviation * rng.standard_normal(shape, np.float32)

    def add_normed(layer: str, *shape: int, gamma: float = 1.0) -> None:
        add(layer, *shape)
        for part, value in zip(NORM_PARTS, (gamma, 0, 0, 1), strict=True):
            weights[f"{layer}/{part}"] = np.full(shape[-1], value, np.float32)

    add_normed("stem", 3, 3, BOARD_PLANES, channels)
    add("hand", HAND_PLANES, channels, gain=0.5)
    for block in range(settings.blocks):
        add_normed(f"block{block}a", 3, 3, channels, channels)
        add_normed(f"block{block}b", 3, 3, channels, channels, gamma=0.5 / settings.blocks**0.5)
    add("policy", channels, POLICY_PLANES, gain=_HEAD_GAIN)
    add_normed("value", channels, value_planes)
    add("hidden", value_planes * SQUARES, hidden_units)
    add("outcome", hidden_units, 1, gain=_HEAD_GAIN)
    for layer, size in (("policy", POLICY_LABELS), ("hidden", hidden_units), ("outcome", 1)):
        weights[f"{layer}/b"] = np.zeros(size, np.float32)
    # Options draw last, so that networks with and without them share their other weights.
    for block in range(settings.blocks - 1, -1, -2) if settings.global_pooling else ():
        add(f"block{block}a", channels, channels, gain=0.5, part="pool")
    if units := settings.history_units:
        weights.update(_lstm_weights(units, rng))
        add("history", units, POLICY_LABELS, gain=_HEAD_GAIN, part="policy")
        add("history", units, hidden_units, gain=0.5, part="value")
    return weights


def _lstm_weights(units: int, rng: np.random.Generator) -> Weights:
    biases = np.zeros((8, units), np.float32)
    biases[1] = 1  # the forget gate starts open
    return {
        "history/moves": 0.3 * rng.standard_normal((POLICY_LABELS + 1, units), np.float32),
        "history/W": units**-0.5 * rng.standard_normal((4, units, units), np.float32),
        "history/R": units**-0.5 * rng.standard_normal((4, units, units), np.float32),
        "history/b": biases,
    }


def random_model(settings: NetworkSettings, seed: int) -> bytes:
    return to_onnx(fold_norms(random_weights(settings, seed)))
