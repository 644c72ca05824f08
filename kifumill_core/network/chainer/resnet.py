"""The network's forward pass in Chainer, from packed features."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.recurrent import read_history
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.description import network_of
from kifumill_core.network.flat import FlatLayout
from kifumill_core.network.layers import (
    BOARD,
    MEAN_CENTRE,
    MEAN_SCALE,
    OFFSET_BETWEEN,
    Attention,
    Convolution,
    Dense,
    Means,
    Planes,
    SquareBias,
)
from kifumill_core.network.weights import NORM_PARTS, Weights
from kifumill_core.shogi.leaves import HAND_OFFSET, HISTORY_OFFSET

Made = dict[str, Any]
"""Chainer variables by name: the inputs, and what each layer so far has given."""


class ResNet:
    """Weights on a device. With batch norms it trains; with folded weights it only infers.

    Use it, like every array that it returns, within `device.active()`.
    """

    def __init__(self, weights: Weights, device: ChainerDevice) -> None:
        self.description = network_of(weights)
        self._spent = self.description.spent_layers()
        self._device, self._layers = device, device.layers
        self._functions = import_chainer().functions
        self._folded = "stem/gamma" not in weights
        if self._folded:
            self._tensors = {name: self._place(name, array) for name, array in weights.items()}
            return
        self.layout = FlatLayout(weights)
        self.flat = device.xp.asarray(self.layout.join(weights))
        """A training network's weights. Each of its tensors is a view of this."""
        self._tensors = self.layout.split(self.flat)
        for name in self.layout.learned:
            self._tensors[name] = import_chainer().Parameter(self._tensors[name])

    def _place(self, name: str, host_array: Any) -> Any:
        dtype = np.float32 if name.startswith("history/") else self._device.dtype
        array = self._device.xp.array(host_array, dtype=dtype, order="C")
        return self._layers.prepare_kernel(array) if array.ndim == 4 else array

    def parameters(self) -> dict[str, Any]:
        """The tensors that gradients change, in the order of `flat`."""
        return {name: self._tensors[name] for name in self.layout.learned}

    def weights(self) -> Weights:
        """A training network's weights, copied to the host."""
        return self.layout.split(self._device.to_host(self.flat))

    def __call__(self, features: NDArray[np.uint8]) -> dict[str, Any]:
        """Each head's logits of (batch, outputs) by its name, for features on the host."""
        network, made = self.description, self._unpack(self._device.xp.asarray(features))
        if network.history_units:
            history = features[:, HISTORY_OFFSET:].view(np.uint16)
            made["history"] = read_history(history, self._tensors, self._device.xp)
        for layer, spent in zip(network.layers, self._spent, strict=True):
            match layer:
                case Convolution():
                    made[layer.name] = self._convolution(layer, made)
                case SquareBias() | Attention():
                    made[layer.name] = self._by_square(layer, made)
                case Means():
                    means = self._layers.board_mean(made[layer.source])
                    made[layer.name] = means if self._folded else (means - MEAN_CENTRE) * MEAN_SCALE
                case _:
                    made[layer.name] = self._rows(layer, made)
            for name in spent:
                del made[name]
        return {head.name: made[last] for head, last in network.outputs}

    def _convolution(self, layer: Convolution, made: Made) -> Any:
        layers, tensors, source = self._layers, self._tensors, made[layer.source]
        convolve = layers.convolve_folded if self._folded else layers.convolve
        board = (convolve if layer.size == 3 else layers.pointwise)(
            source, tensors[f"{layer.name}/W"]
        )
        if side := layer.side:
            rows = layers.board_mean(source) if side.rows == "mean" else made[side.rows]
            board = layers.add_to_squares(board, self._functions.matmul(rows, tensors[side.matrix]))
        skip = made[layer.skip] if layer.skip else None
        if not self._folded:
            norm = [tensors[f"{layer.name}/{part}"] for part in NORM_PARTS]
            return layers.norm_relu(board, norm, skip, layer.relu)
        bias = tensors[f"{layer.name}/b"]
        if layer.relu:
            return layers.relu_folded(board, bias, skip)
        board = layers.add_to_squares(board, self._device.xp.tile(bias, (len(made["hands"]), 1)))
        return board if skip is None else board + skip

    def _by_square(self, layer: SquareBias | Attention, made: Made) -> Any:
        from kifumill_core.network.chainer.attention import Attend  # it imports Chainer

        squares = self._layers.to_squares(made[layer.source])
        if isinstance(layer, SquareBias):
            squares = squares + self._tensors[f"{layer.name}/W"]
        else:
            (squares,) = Attend(self._offsets).apply((squares, self._tensors[f"{layer.name}/b"]))
        return self._layers.from_squares(squares)

    @functools.cached_property
    def _offsets(self) -> Any:
        """Uploaded once, so that no later pass waits for the copy."""
        return self._device.xp.array(OFFSET_BETWEEN.T, order="C")

    def _rows(self, layer: Planes | Dense, made: Made) -> Any:
        layers, functions = self._layers, self._functions
        source, matrix = made[layer.source], self._tensors[f"{layer.name}/W"]
        if isinstance(layer, Planes):
            rows = layers.flatten(layers.pointwise(source, matrix))
        else:
            rows = functions.matmul(layers.flatten(source) if source.ndim == 4 else source, matrix)
        rows = rows + self._tensors[f"{layer.name}/b"]
        if side := layer.side:
            bias = functions.matmul(made[side.rows], self._tensors[side.matrix])
            rows = rows + functions.cast(bias, rows.dtype)
        return functions.relu(rows) if isinstance(layer, Dense) and layer.relu else rows

    def _unpack(self, features: Any) -> Made:
        """The board's planes, and one number (batch, 57 or 119) for each constant plane."""
        xp, rows, dtype = self._device.xp, len(features), self._device.dtype
        shifts = xp.arange(8, dtype=xp.uint8)
        hands = (features[:, HAND_OFFSET:HISTORY_OFFSET, None] >> shifts) & 1
        return {
            BOARD: self._layers.arrange(features, dtype),
            "hands": hands.reshape(rows, -1)[:, : self.description.hand_planes].astype(dtype),
        }
