"""One of our ONNX models, run by Chainer as an evaluator."""

from collections.abc import Callable

import numpy as np

from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.onnx.graph import from_onnx
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.leaves import POLICY_LABELS, Leaves


class ChainerModel:
    """Packed bits go to the device, and only the legal moves' logits come back."""

    def __init__(self, model: bytes | Weights, device: ChainerDevice) -> None:
        """`model` is ONNX, or the folded weights that `from_onnx` takes from it."""
        self.description = device.description
        self._device = device
        with device.active():
            self._network = ResNet(from_onnx(model) if isinstance(model, bytes) else model, device)
        self.reads_history = self._network.description.history_units > 0

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        if rows:
            self._start(leaves, rows)()

    def _start(self, leaves: Leaves, rows: int) -> Callable[[], None]:
        device, chainer = self._device, import_chainer()
        legal = np.repeat(np.arange(rows) * POLICY_LABELS, np.diff(leaves.offsets[: rows + 1]))
        legal += leaves.labels[: len(legal)]
        with device.active(), chainer.no_backprop_mode():
            heads = self._network(leaves.features[:rows])
            policy, value = heads["policy"], heads["value"].reshape(-1)
            logits = policy.array.take(device.xp.asarray(legal))
            chances = chainer.functions.sigmoid(value.array.astype(np.float32)).array
            fetched = device.to_host_later(logits, chances)

        def wait() -> None:
            leaves.logits[: len(legal)], leaves.values[:rows] = fetched()

        return wait


class ChainerModelOnGpu(ChainerModel):
    """Python queues the next batch while the GPU works on this one."""

    def submit(self, leaves: Leaves, rows: int) -> Callable[[], None]:
        return self._start(leaves, rows)
