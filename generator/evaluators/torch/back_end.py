"""The back end `torch`. PyTorch takes seconds to import, so only `open` imports it."""

import importlib.util

import numpy as np
from msgspec.structs import replace

from generator.evaluators.back_end import BackEnd, Mode, Order
from generator.evaluators.interface import Evaluator
from generator.evaluators.torch.plan import Plan, convert_for_torch, has_finite_filters
from kifumill_core.config.evaluator import Convolutions, EvaluatorSettings
from kifumill_core.network.onnx.intake import CheckedModel
from kifumill_core.system.cuda import require_torch, torch_installed
from kifumill_core.system.errors import KifumillError

Planned = tuple[Plan, np.ndarray]
"""A model's plan, and the flat array of its weights."""


class Torch(BackEnd[Planned]):
    form = tuple[Plan, np.ndarray]
    cpu_precisions, gpu_precisions = ("fp32",), ("int8", "fp16", "tf32", "fp32")
    gpu_modes = (
        Mode(0, "fp16", convolutions="triton"),
        Mode(0, "fp16"),
        Mode(1, "int8", convolutions="triton"),
        Mode(1, "fp16", convolutions="plain"),
        Mode(2, "tf32"),
        Mode(3, "fp32"),
    )
    options, takes_large_models = ("convolutions",), True
    learner_precisions = (("fp16", "bf16"), ("tf32", "tf32"), ("fp32", "fp32"))

    def variants(self, settings: EvaluatorSettings) -> dict[str, EvaluatorSettings]:
        """One for each kind of convolution. Triton's run in fp16 or int8, and only they in int8."""
        kinds: list[Convolutions] = ["fused", "plain"]
        if settings.convolutions != "auto":
            kinds = [settings.convolutions]
        elif settings.precision == "int8":
            kinds = ["triton"]
        elif settings.precision in ("auto", "fp16") and triton_installed():
            kinds.insert(0, "triton")
        return {f"torch ({kind})": replace(settings, convolutions=kind) for kind in kinds}

    def is_installed(self, gpu: int) -> bool:
        return torch_installed(gpu)

    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        if settings.precision == "int8" and settings.convolutions != "triton":
            raise KifumillError(
                'evaluator.precision "int8" on a GPU needs evaluator.convolutions "triton", '
                f'not "{settings.convolutions}"'
            )
        require_torch(gpu)
        if gpu >= 0 and settings.convolutions == "triton" and not triton_installed():
            raise KifumillError("Triton is not installed: run `kifumill setup --gpu --torch`")

    def prepare(self, order: Order, checked: CheckedModel) -> Planned:
        precision = order.settings.precision
        planned = convert_for_torch(
            checked.proto, checked.spec, precision, order.calibration, checked.files
        )
        if not has_finite_filters(*planned):
            raise KifumillError("its weights are too large")
        return planned

    def open(self, order: Order, form: Planned) -> Evaluator:
        from generator.evaluators.torch.evaluator import open_with_torch

        return open_with_torch(*form, order.settings, order.gpu, order.batch_size)


def triton_installed() -> bool:
    """PyTorch's builds for CUDA bring it."""
    return bool(importlib.util.find_spec("triton"))
