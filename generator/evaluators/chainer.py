"""The back end `chainer`: our own network, run by the learner's default library."""

import importlib.util
from typing import cast

import numpy as np

from generator.evaluators.back_end import BackEnd, Mode, Order
from generator.evaluators.interface import DeviceEvaluator, Evaluator, Wait
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.chainer.device import ChainerDevice, Precision
from kifumill_core.network.chainer.setup import chainer_installed, import_chainer
from kifumill_core.network.onnx.graph import from_onnx
from kifumill_core.network.onnx.intake import CheckedModel
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.leaves import POLICY_LABELS, Leaves


class Chainer(BackEnd[Weights]):
    form = dict[str, np.ndarray]
    cpu_precisions, options, is_optional = ("fp32",), ("cudnn",), False
    gpu_modes = (  # Winograd's convolutions have no fp16, and cuDNN's no true fp32
        Mode(0, "tf32"),
        Mode(0, "tf32", cudnn=True),
        Mode(2, "fp16", cudnn=True),
        Mode(3, "fp32"),
    )
    learner_precisions = (("tf32", "tf32"), ("fp32", "fp32"))
    precision_limits = "Chainer has fp16 only with cuDNN, and TF32 only from Ampere on"

    def is_installed(self, gpu: int) -> bool:
        return chainer_installed() and (gpu < 0 or bool(importlib.util.find_spec("cupy")))

    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        _device(settings, gpu)

    def prepare(self, order: Order, checked: CheckedModel) -> Weights:
        return from_onnx(checked.proto.SerializeToString())

    def open(self, order: Order, form: Weights) -> Evaluator:
        return ChainerModel(form, _device(order.settings, order.gpu))


def _device(settings: EvaluatorSettings, gpu: int) -> ChainerDevice:
    """In fp32 it leaves cuDNN out.

    cuDNN uses TF32 unless an environment variable forbids it, and a learner would inherit that.
    """
    precision = cast(Precision, settings.precision)
    return ChainerDevice.open(gpu, settings.cudnn and precision != "fp32", precision)


class ChainerModel(DeviceEvaluator):
    """Packed bits go to the device, and only the legal moves' logits come back."""

    def __init__(self, folded: Weights, device: ChainerDevice) -> None:
        """`folded` are a model's weights, as `from_onnx` gives them."""
        from kifumill_core.network.chainer.resnet import ResNet  # it imports Chainer

        self.description, self.precision = device.description, device.precision
        self._device, self.answers_later = device, device.gpu >= 0
        with device.active():
            self._network = ResNet(folded, device)
        self.reads_history = self._network.description.history_units > 0

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        if not rows:
            return lambda: None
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
