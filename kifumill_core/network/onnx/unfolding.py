"""A user's model as weights to go on training from.

A model file has its batch norms folded into its convolutions, and a deep network trains badly
without them. So each is put back, with the mean and variance that the convolution gives on real
positions, and with a scale and shift that undo it. The network then answers as the file does.
"""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.description import network_of, settings_of
from kifumill_core.network.layers import Convolution
from kifumill_core.network.onnx.editing import with_outputs
from kifumill_core.network.onnx.feeding import input_batches
from kifumill_core.network.onnx.foreign import folded_convolutions, foreign_model, split_weights
from kifumill_core.network.onnx.graph import ForeignModelError, from_onnx, normed_tensor, to_onnx
from kifumill_core.network.onnx.intake import ModelSpec, new_session, parse_model
from kifumill_core.network.onnx.program import read_program
from kifumill_core.network.weights import NORM_EPSILON, Weights, unfold_means
from kifumill_core.shogi.leaves import AOBAZERO_HAND_PLANES
from kifumill_core.system.errors import KifumillError

CALIBRATION_ROWS = 512
_Statistics = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Each channel's mean and variance."""


class UntrainableModelError(KifumillError):
    """A model that can be played, but not trained."""


class StartingModel:
    """Takes a checked model. Raises UntrainableModelError if no back end could train it."""

    def __init__(self, model: bytes) -> None:
        graph, self._spec = parse_model(model)
        if self._spec.hand_planes == AOBAZERO_HAND_PLANES:
            raise UntrainableModelError(
                "it has AobaZero's layout, and the learner's samples have no move numbers: "
                "train it elsewhere, or give it as network.first_model"
            )
        self.network: NetworkSettings | None = None
        """Its sizes if it is our network, or None if only its own graph describes it."""
        try:
            self._folded, self._graph = from_onnx(graph.SerializeToString()), b""
            self.network = settings_of(self._folded)
        except ForeignModelError:
            if rows := self._spec.fixed_batch:
                raise UntrainableModelError(
                    f"its batch size is fixed at {rows}: to train it, export it with a free one"
                ) from None
            try:
                read_program(graph, fix="train it elsewhere, or give it as network.first_model")
            except KifumillError as error:
                raise UntrainableModelError(str(error)) from None
            self._folded = split_weights(graph)
            self._graph = graph.SerializeToString()

    def trainable(
        self, features: NDArray[np.uint8], relative: Weights | None = None
    ) -> tuple[Weights, bytes]:
        """Weights with batch norms fitted to these positions, and a foreign network's graph.

        Under a batch norm a kernel's size is free, but it decides how far a step turns the kernel.
        Each gets the size that it has in `relative`, a network of this shape, or else He's.
        """
        weights, sides = dict(self._folded), {}
        if self._graph:
            model = foreign_model(self._graph, weights)
            tensors = folded_convolutions(onnx.load_model_from_string(self._graph))
        else:
            model = to_onnx(weights)
            unfold_means(weights)
            layers = [each for each in network_of(weights).layers if isinstance(each, Convolution)]
            tensors = {layer.name: normed_tensor(layer) for layer in layers}
            sides = {layer.name: [layer.side.matrix] for layer in layers if layer.side}
        for layer, statistics in _measure(model, tensors, self._spec, features).items():
            matrices = [f"{layer}/W", *sides.get(layer, [])]
            sizes = _sizes(relative, matrices) if relative else math.sqrt(2)
            _unfold(weights, layer, matrices, sizes / _sizes(weights, matrices), statistics)
        return weights, self._graph


def _sizes(weights: Weights, matrices: list[str]) -> np.ndarray:
    """For each channel, the L2 norm of all the weights that lead to it."""
    channels = weights[matrices[0]].shape[-1]
    squares = sum(np.square(weights[name]).reshape(-1, channels).sum(0) for name in matrices)
    return np.sqrt(np.maximum(squares, 1e-8))


def _unfold(
    weights: Weights, layer: str, matrices: list[str], scale: np.ndarray, statistics: _Statistics
) -> None:
    """Scale each channel's weights, and add a batch norm that makes up for it."""
    mean, variance = statistics
    for name in matrices:
        weights[name] = (weights[name] * scale).astype(np.float32)
    parts = {
        "gamma": np.sqrt(variance * scale**2 + NORM_EPSILON) / scale,
        "beta": mean,
        "mean": (mean - weights.pop(f"{layer}/b")) * scale,
        "variance": variance * scale**2,
    }
    weights |= {f"{layer}/{part}": array.astype(np.float32) for part, array in parts.items()}


def _measure(
    model: bytes, tensors: dict[str, str], spec: ModelSpec, features: NDArray[np.uint8]
) -> dict[str, _Statistics]:
    """By layer. A tensor that is no whole board, as in squeeze-and-excitation, is left out."""
    if not tensors:
        return {}
    probe = with_outputs(onnx.load_model_from_string(model), tensors.values())
    session = new_session(probe, threads=0, as_written=True)  # or it may fuse an output away
    sums: dict[str, np.ndarray] = {}
    for inputs in input_batches(spec, features):
        for layer, board in zip(tensors, session.run(None, inputs), strict=True):
            if board.shape[2:] == (9, 9):
                powers = [(board.astype(np.float64) ** n).mean((2, 3)).sum(0) for n in (1, 2)]
                sums[layer] = sums.get(layer, 0) + np.array(powers) / len(features)
    return {
        layer: (mean, np.maximum(square - mean**2, 0)) for layer, (mean, square) in sums.items()
    }
