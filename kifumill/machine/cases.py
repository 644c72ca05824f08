"""The ways to run a network on a device, each tried in a process of its own.

A CUDA fault spoils its process, and CUDA's libraries read their settings only once, so cases that
shared a process would spoil each other.
"""

from typing import NamedTuple

from generator.evaluators.accuracy import Drift, answer, drift, trial_leaves
from generator.evaluators.interface import Evaluator, fallback_of
from generator.evaluators.registry import check_device, open_evaluator
from kifumill_core.config.evaluator import Backend, Convolutions, EvaluatorSettings, Precision
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.jit.wide import has_pair_products
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import fold_norms
from kifumill_core.system.cuda import torch_installed
from kifumill_core.system.errors import KifumillError

FP32_TOLERANCE = 1e-4
_PARITY_ROWS = 64


class Case(NamedTuple):
    """One way to run a network: a device, a back end and a precision."""

    gpu: int
    backend: Backend
    precision: Precision
    cudnn: bool = False
    """Chainer's switch. The other back ends have none: on a GPU they always use cuDNN."""
    convolutions: Convolutions = "fused"
    """PyTorch's, on a GPU."""

    def __str__(self) -> str:
        layers = f" {'cuDNN' if self.cudnn else 'Winograd'}" if self.backend == "chainer" else ""
        layers += f" {self.convolutions}" * (self.convolutions != "fused")
        return f"{self.backend}{layers} {self.precision}"

    @property
    def settings(self) -> EvaluatorSettings:
        """With limits that let any answers through, for the caller to judge."""
        return EvaluatorSettings(
            backend=self.backend,
            precision=self.precision,
            cudnn=self.cudnn,
            convolutions=self.convolutions,
            max_policy_kl=10,
            max_value_error=1,
        )

    def require(self) -> None:
        """Raise if this back end is not installed for this device."""
        check_device(self.settings, self.gpu)
        if self.cudnn and not import_chainer().backends.cuda.cudnn_enabled:
            raise KifumillError("CuPy has no cuDNN")

    def open(self, model: bytes, batch_size: int) -> Evaluator:
        """Raises, where a worker would take the nearest thing that works."""
        self.require()
        evaluator = open_evaluator(model, self.settings, self.gpu, batch_size)
        if fallback := fallback_of(evaluator):
            raise KifumillError(f"the model {fallback}")
        return evaluator


def cases_for(gpu: int) -> list[Case]:
    """Those that a run is likeliest to use come first."""
    if gpu < 0:
        on_cpu: list[tuple[Backend, Precision]]
        on_cpu = [("numba", "int16")] if has_pair_products() else []
        on_cpu += [("onnxruntime", "fp32"), ("onnxruntime", "int8"), ("chainer", "fp32")]
        on_cpu += [("torch", "fp32")] if torch_installed(gpu) else []
        return [Case(gpu, *case) for case in on_cpu]
    return [
        Case(gpu, "onnxruntime", "fp16"),
        Case(gpu, "torch", "fp16", convolutions="triton"),
        Case(gpu, "torch", "fp16"),
        Case(gpu, "chainer", "tf32"),  # Winograd has no fp16
        Case(gpu, "chainer", "tf32", cudnn=True),  # and cuDNN no true fp32
        Case(gpu, "tensorrt", "fp16"),
        Case(gpu, "torch", "int8", convolutions="triton"),
        Case(gpu, "torch", "fp16", convolutions="plain"),
        Case(gpu, "onnxruntime", "tf32"),
        Case(gpu, "torch", "tf32"),
        Case(gpu, "chainer", "fp16", cudnn=True),
        *(Case(gpu, backend, "fp32") for backend in ("onnxruntime", "torch", "chainer")),
        Case(gpu, "tensorrt", "tf32"),
        Case(gpu, "tensorrt", "fp32"),
    ]


def lively_model(network: NetworkSettings) -> bytes:
    """A new network answers nearly the same to everything, which would hide a wrong answer."""
    weights = random_weights(network, seed=0)
    weights["policy/W"] *= 30
    weights["outcome/W"] *= 30
    return to_onnx(fold_norms(weights))


def drift_from_cpu(case: Case, model: bytes) -> Drift:
    """Against ONNX Runtime in fp32, on positions that no calibration has seen."""
    leaves = trial_leaves((), _PARITY_ROWS, seed=2)
    answers = answer(case.open(model, _PARITY_ROWS), leaves)
    return drift(answer(Case(-1, "onnxruntime", "fp32").open(model, 16), leaves), answers)


def agrees(case: Case, loss: Drift, fp32_tolerance: float = FP32_TOLERANCE) -> bool:
    """Whether a case's drift from the CPU's answers is within the limit for its precision."""
    if case.precision == "fp32":
        return loss.largest <= fp32_tolerance
    return loss.is_within(EvaluatorSettings())
