"""The random weights that a run starts from. Chainer is not needed."""

import math

import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.description import describe
from kifumill_core.network.layers import OFFSETS, Attention, Convolution, Layer, Means, SquareBias
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import NORM_PARTS, Weights, fold_norms
from kifumill_core.shogi.leaves import POLICY_LABELS


def random_weights(settings: NetworkSettings, seed: int) -> Weights:
    """He-normal weights with their batch norms, the same for the same seed."""
    network, rng = describe(settings), np.random.default_rng(seed)
    weights: Weights = {}

    def draw(name: str, shape: tuple[int, ...], gain: float) -> None:
        deviation = gain * math.sqrt(2 / math.prod(shape[:-1]))
        weights[name] = deviation * rng.standard_normal(shape, np.float32)

    def draw_sides(rows: str, layers: list[Layer]) -> None:
        for layer in layers:
            if (side := layer.side) and side.rows == rows:
                draw(side.matrix, (side.inputs, layer.outputs), side.gain)

    def draw_layers(layers: list[Layer]) -> None:
        for layer in layers:
            if isinstance(layer, Attention):
                weights[f"{layer.name}/b"] = np.zeros((OFFSETS, layer.heads), np.float32)
            elif isinstance(layer, SquareBias):
                draw(f"{layer.name}/W", layer.shape, gain=1.0)
            elif not isinstance(layer, Means):
                gain = 1.0 if isinstance(layer, Convolution) else layer.gain
                draw(f"{layer.name}/W", layer.shape, gain)
                weights.update(_vectors(layer))
            draw_sides("hands", [layer])
        draw_sides("mean", layers[::-1])

    # Options and training's own heads draw last, so that they change no other weight of a seed.
    last = network.training_layers()
    draw_layers([layer for layer in network.layers if layer not in last])
    if network.history_units:
        weights |= _lstm_weights(network.history_units, rng)
        draw_sides("history", network.layers)
    draw_layers(last)
    return weights


def random_model(settings: NetworkSettings, seed: int) -> bytes:
    """`random_weights` as an ONNX model."""
    return to_onnx(fold_norms(random_weights(settings, seed)))


def _vectors(layer: Layer) -> Weights:
    parts: dict[str, float] = {"b": 0}
    if isinstance(layer, Convolution):
        parts = dict(zip(NORM_PARTS, (layer.gamma, 0, 0, 1), strict=True))
    return {
        f"{layer.name}/{part}": np.full(layer.outputs, value, np.float32)
        for part, value in parts.items()
    }


def _lstm_weights(units: int, rng: np.random.Generator) -> Weights:
    biases = np.zeros((8, units), np.float32)
    biases[1] = 1  # the forget gate starts open
    return {
        "history/moves": 0.3 * rng.standard_normal((POLICY_LABELS + 1, units), np.float32),
        "history/W": units**-0.5 * rng.standard_normal((4, units, units), np.float32),
        "history/R": units**-0.5 * rng.standard_normal((4, units, units), np.float32),
        "history/b": biases,
    }
