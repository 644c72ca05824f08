"""One of our ONNX models, run by Chainer as an evaluator."""

from collections.abc import Callable

import numpy as np

from kifumill_core.chainer.device import Backend
from kifumill_core.chainer.resnet import ResNet
from kifumill_core.chainer.setup import import_chainer
from kifumill_core.model.onnx_graph import from_onnx
from kifumill_core.model.weights import Weights
from kifumill_core.shogi.leaves import POLICY_LABELS, Leaves


class ChainerModel:
    """Packed bits go to the device, and only the legal moves' logits come back."""

    def __init__(self, model: bytes | Weights, backend: Backend) -> None:
        """`model` is ONNX, or the folded weights that `from_onnx` takes from it."""
        self.description = backend.description
        self._backend = backend
        with backend.active():
            self._network = ResNet(from_onnx(model) if isinstance(model, bytes) else model, backend)
        self.reads_history = self._network.reads_history

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        if rows:
            self._start(leaves, rows)()

    def _start(self, leaves: Leaves, rows: int) -> Callable[[], None]:
        backend, chainer = self._backend, import_chainer()
        legal = np.repeat(np.arange(rows) * POLICY_LABELS, np.diff(leaves.offsets[: rows + 1]))
        legal += leaves.labels[: len(legal)]
        with backend.active(), chainer.no_backprop_mode():
            policy, value = self._network(leaves.features[:rows])
            logits = policy.array.take(backend.xp.asarray(legal))
            chances = chainer.functions.sigmoid(value.array.astype(np.float32)).array
            fetched = backend.to_host_later(logits, chances)

        def wait() -> None:
            leaves.logits[: len(legal)], leaves.values[:rows] = fetched()

        return wait


class ChainerModelOnGpu(ChainerModel):
    """Python queues the next batch while the GPU works on this one."""

    def submit(self, leaves: Leaves, rows: int) -> Callable[[], None]:
        return self._start(leaves, rows)
