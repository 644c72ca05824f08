"""The policy and value network's forward pass in Chainer, from packed features."""

from typing import Any

import numpy as np

from kifumill_core.chainer.device import ChainerDevice
from kifumill_core.chainer.recurrent import read_history
from kifumill_core.chainer.setup import import_chainer
from kifumill_core.model.flat import FlatLayout
from kifumill_core.model.weights import (
    NORM_PARTS,
    SQUARES,
    Weights,
    count_blocks,
    reads_history,
)
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    HAND_OFFSET,
    HAND_PLANES,
    HISTORY_OFFSET,
    PLANE_BYTES,
)


class ResNet:
    """Weights on a device. With batch norms it trains; with folded weights it only infers.

    Use it, like every array that it returns, within `backend.active()`.
    """

    def __init__(self, weights: Weights, backend: ChainerDevice) -> None:
        self.backend, self._layers = backend, backend.layers
        self._chainer = import_chainer()
        self._blocks = count_blocks(weights)
        self.reads_history = reads_history(weights)
        self._folded = "stem/gamma" not in weights
        if self._folded:
            self._tensors = {name: self._place(name, array) for name, array in weights.items()}
            return
        self.layout = FlatLayout(weights)
        self.flat = backend.xp.asarray(self.layout.join(weights))
        """A training network's weights. Each of its tensors is a view of this."""
        self._tensors = self.layout.split(self.flat)
        for name in self.layout.learned:
            self._tensors[name] = self._chainer.Parameter(self._tensors[name])

    def _place(self, name: str, host_array: Any) -> Any:
        dtype = np.float32 if name.startswith("history/") else self.backend.dtype
        array = self.backend.xp.array(host_array, dtype=dtype, order="C")
        return self._layers.prepare_kernel(array) if array.ndim == 4 else array

    def parameters(self) -> dict[str, Any]:
        """The tensors that gradients change, in the order of `flat`."""
        return {name: self._tensors[name] for name in self.layout.learned}

    def weights(self) -> Weights:
        """A training network's weights, copied to the host."""
        return self.layout.split(self.backend.to_host(self.flat))

    def __call__(self, features: Any) -> tuple[Any, Any]:
        """Policy logits (batch, 2187) and value logits (batch,) for features on the host."""
        layers, tensors, functions = self._layers, self._tensors, self._chainer.functions
        board, hands = self._unpack(self.backend.xp.asarray(features))
        hand_bias = functions.matmul(hands, tensors["hand/W"])
        stem = layers.add_to_squares(self._convolve("stem", board), hand_bias)
        trunk = self._activate("stem", stem)
        for block in range(self._blocks):
            trunk = self._block(f"block{block}a", f"block{block}b", trunk)
        policy = layers.flatten(layers.pointwise(trunk, tensors["policy/W"])) + tensors["policy/b"]
        value = layers.flatten(self._activate("value", layers.pointwise(trunk, tensors["value/W"])))
        hidden = self._dense("hidden", value)
        if self.reads_history:
            history = features[:, HISTORY_OFFSET:].view(np.uint16)
            state = read_history(history, tensors, self.backend.xp)
            policy, hidden = (
                head + functions.cast(functions.matmul(state, tensors[name]), head.dtype)
                for head, name in ((policy, "history/policy"), (hidden, "history/value"))
            )
        return policy, self._dense("outcome", functions.relu(hidden)).reshape(-1)

    def _block(self, first: str, second: str, trunk: Any) -> Any:
        branch = self._convolve(first, trunk)
        if (pool := self._tensors.get(f"{first}/pool")) is not None:
            bias = self._chainer.functions.matmul(self._layers.board_mean(trunk), pool)
            branch = self._layers.add_to_squares(branch, bias)
        branch = self._convolve(second, self._activate(first, branch))
        return self._activate(second, branch, skip=trunk)

    def _unpack(self, features: Any) -> tuple[Any, Any]:
        """The board's planes, and one number (batch, 57) for each constant plane."""
        xp, rows, dtype = self.backend.xp, len(features), self.backend.dtype
        shifts = xp.arange(8, dtype=xp.uint8)
        planes = features[:, :HAND_OFFSET].reshape(rows, BOARD_PLANES, PLANE_BYTES)
        by_byte = xp.ascontiguousarray(planes.transpose(2, 0, 1))
        squares = (by_byte[:, None] >> shifts[:, None, None]) & 1
        hands = (features[:, HAND_OFFSET:HISTORY_OFFSET, None] >> shifts) & 1
        return (
            self._layers.arrange(squares.reshape(-1, rows, BOARD_PLANES)[:SQUARES], dtype),
            hands.reshape(rows, -1)[:, :HAND_PLANES].astype(dtype),
        )

    def _convolve(self, layer: str, board: Any) -> Any:
        convolve = self._layers.convolve_folded if self._folded else self._layers.convolve
        return convolve(board, self._tensors[f"{layer}/W"])

    def _activate(self, layer: str, board: Any, skip: Any = None) -> Any:
        if self._folded:
            return self._layers.relu_folded(board, self._tensors[f"{layer}/b"], skip)
        norm = [self._tensors[f"{layer}/{part}"] for part in NORM_PARTS]
        return self._layers.norm_relu(board, norm, skip)

    def _dense(self, layer: str, rows: Any) -> Any:
        product = self._chainer.functions.matmul(rows, self._tensors[f"{layer}/W"])
        return product + self._tensors[f"{layer}/b"]
