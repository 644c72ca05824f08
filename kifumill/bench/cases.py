"""The ways to run a network on a device, each tried in a process of its own.

A CUDA fault spoils its process, and CUDA's libraries read their settings only once, so cases that
shared a process would spoil each other.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple, TypeVar

from generator.evaluators.accuracy import Drift, answer, drift, trial_leaves
from generator.evaluators.interface import Evaluator
from generator.evaluators.loading import open_evaluator
from kifumill_core.config.evaluator import Backend, EvaluatorSettings, Precision
from kifumill_core.errors import KifumillError
from kifumill_core.network.intake import one_line

FP32_TOLERANCE = 1e-4
_PARITY_ROWS = 64

Result = TypeVar("Result")


class Case(NamedTuple):
    gpu: int
    backend: Backend
    precision: Precision
    cudnn: bool = False
    """Chainer's switch. ONNX Runtime has none: on a GPU it always uses cuDNN."""

    def __str__(self) -> str:
        layers = f" {'cuDNN' if self.cudnn else 'Winograd'}" if self.backend == "chainer" else ""
        return f"{self.backend}{layers} {self.precision}"

    def open(self, model: bytes, batch_size: int) -> Evaluator:
        """Raises, where a worker would take the nearest thing that works."""
        settings = EvaluatorSettings(
            backend=self.backend,
            precision=self.precision,
            cudnn=self.cudnn,
            max_policy_kl=10,
            max_value_error=1,
        )
        evaluator = open_evaluator(model, settings, self.gpu, batch_size)
        if self.cudnn and "cuDNN" not in evaluator.description:
            raise KifumillError("CuPy has no cuDNN")
        if not evaluator.description.endswith(self.precision):
            raise KifumillError(f"this device or model cannot run in {self.precision}")
        return evaluator


def cases_for(gpu: int) -> list[Case]:
    if gpu < 0:
        on_cpu: list[tuple[Backend, Precision]]
        on_cpu = [("onnxruntime", "fp32"), ("onnxruntime", "int8"), ("chainer", "fp32")]
        return [Case(gpu, *case) for case in on_cpu]
    backends: list[tuple[Backend, bool]]
    backends = [("onnxruntime", False), ("tensorrt", False), ("chainer", True), ("chainer", False)]
    precisions: list[Precision] = ["fp32", "tf32", "fp16"]
    return [
        Case(gpu, backend, precision, cudnn)
        for backend, cudnn in backends
        for precision in precisions
        if (backend, cudnn, precision) != ("chainer", False, "fp16")  # Winograd has no fp16
    ]


def drift_from_cpu(case: Case, model: bytes) -> Drift:
    """Against ONNX Runtime in fp32, on positions that no calibration has seen."""
    leaves = trial_leaves((), _PARITY_ROWS, seed=2)
    answers = answer(case.open(model, _PARITY_ROWS), leaves)
    return drift(answer(Case(-1, "onnxruntime", "fp32").open(model, 16), leaves), answers)


def agrees(case: Case, loss: Drift) -> bool:
    if case.precision == "fp32":
        return loss.largest <= FP32_TOLERANCE
    limits = EvaluatorSettings()
    return loss.policy_kl <= limits.max_policy_kl and loss.value_error <= limits.max_value_error


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Any failure, a crash too, comes back as a KifumillError."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise KifumillError("its process crashed") from None
        except Exception as error:  # the back ends' errors share no base class
            raise KifumillError(one_line(error)) from None
