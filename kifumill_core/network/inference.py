"""One of our ONNX models, run by Chainer as an evaluator."""

import numpy as np

from kifumill_core.leaves import POLICY_LABELS, Leaves
from kifumill_core.network.backend import Backend
from kifumill_core.network.chainer_setup import import_chainer
from kifumill_core.network.onnx_graph import from_onnx
from kifumill_core.network.resnet import ResNet


class ChainerModel:
    """Packed bits go to the device, and only the legal moves' logits come back."""

    def __init__(self, model: bytes, backend: Backend) -> None:
        self.description = backend.description
        self._backend = backend
        with backend.active():
            self._network = ResNet(from_onnx(model), backend)
        self.reads_history = self._network.reads_history

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        if rows == 0:
            return
        backend, chainer = self._backend, import_chainer()
        legal = np.repeat(np.arange(rows) * POLICY_LABELS, np.diff(leaves.offsets[: rows + 1]))
        legal += leaves.labels[: len(legal)]
        with backend.active(), chainer.no_backprop_mode():
            policy, value = self._network(leaves.features[:rows])
            logits = policy.array.take(backend.xp.asarray(legal))
            chances = chainer.functions.sigmoid(value.array.astype(np.float32)).array
            leaves.logits[: len(legal)] = backend.to_host(logits)
            leaves.values[:rows] = backend.to_host(chances)
