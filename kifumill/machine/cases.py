"""The ways to run a network on a device, each tried in a process of its own.

A CUDA fault spoils its process, and CUDA's libraries read their settings only once, so cases that
shared a process would spoil each other.
"""

from typing import NamedTuple

from generator.evaluators.accuracy import Drift, answer, drift, trial_leaves
from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import check_device, open_evaluator
from generator.evaluators.table import BACK_ENDS, DEFAULT
from kifumill_core.config.evaluator import Backend, Convolutions, EvaluatorSettings, Precision
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import fold_norms
from kifumill_core.system.errors import KifumillError

FP32_TOLERANCE = 1e-4
_PARITY_ROWS = 64


class Case(NamedTuple):
    """One way to run a network: a device, a back end and a precision."""

    gpu: int
    """The GPU's index, or -1 for the CPU."""
    backend: Backend
    precision: Precision
    cudnn: bool = False
    """For a back end that reads this setting. On a GPU the others always use cuDNN."""
    convolutions: Convolutions = "fused"
    """For a back end that reads this setting, on a GPU."""

    def __str__(self) -> str:
        layers = f" {'cuDNN' if self.cudnn else 'Winograd'}" if self.reads("cudnn") else ""
        layers += f" {self.convolutions}" * (self.convolutions != "fused")
        return f"{self.backend}{layers} {self.precision}"

    def reads(self, option: str) -> bool:
        """Whether its back end reads the setting `cudnn` or `convolutions`."""
        return option in BACK_ENDS[self.backend].options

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
        """Raises if the model cannot run in just this way. A worker would fall back instead."""
        self.require()
        evaluator = open_evaluator(model, self.settings, self.gpu, batch_size)
        if evaluator.fallback:
            raise KifumillError(f"the model {evaluator.fallback}")
        return evaluator


def cases_for(gpu: int) -> list[Case]:
    """Every way to run a network on this device. Those that a run is likeliest to use are first."""
    if gpu < 0:
        return [
            Case(gpu, name, precision)
            for name, back_end in BACK_ENDS.items()
            for precision in back_end.precisions(gpu)
            if back_end.is_installed(gpu) or not back_end.is_optional
        ]
    modes = [(name, mode) for name, back_end in BACK_ENDS.items() for mode in back_end.gpu_modes]
    modes.sort(key=lambda pair: pair[1].rank)
    return [Case(gpu, name, mode.precision, mode.cudnn, mode.convolutions) for name, mode in modes]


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
    return drift(answer(Case(-1, DEFAULT, "fp32").open(model, 16), leaves), answers)


def agrees(case: Case, loss: Drift, fp32_tolerance: float = FP32_TOLERANCE) -> bool:
    """Whether a case's drift from the CPU's answers is within the limit for its precision."""
    if case.precision == "fp32":
        return loss.largest <= fp32_tolerance
    return loss.is_within(EvaluatorSettings())
