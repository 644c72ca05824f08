"""The ways to run a network on a device, each tried in a process of its own.

A CUDA fault spoils its process, and CUDA's libraries read their settings only once, so cases that
shared a process would spoil each other.
"""

import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import psutil

from generator.evaluators.accuracy import Drift, answer, drift, trial_leaves
from generator.evaluators.interface import Evaluator, fallback_of
from generator.evaluators.registry import check_device, open_evaluator
from kifumill_core.config.evaluator import Backend, Convolutions, EvaluatorSettings, Precision
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.jit.wide import has_pair_products
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.onnx.intake import one_line
from kifumill_core.network.weights import fold_norms
from kifumill_core.system.cuda import torch_installed
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.signals import die_with_parent

FP32_TOLERANCE = 1e-4
_PARITY_ROWS = 64
_DYING_SECONDS = 10.0
"""A killed process that is stuck in a driver is not waited for any longer."""
_CRASHED = "its process crashed"

Result = TypeVar("Result")


class OutOfTime(KifumillError):
    """A measurement did not fit in the time that was left."""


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


def in_own_process(
    function: Callable[..., Result],
    *arguments: object,
    seconds: float | None = None,
    log: Path | None = None,
) -> Result:
    """Any failure comes back as a KifumillError, and so do a crash and running over `seconds`.

    No process that it starts outlives the call. What they print is added to `log`, and so is the
    traceback of a failure, a crash or a hang.
    """
    context, call = multiprocessing.get_context("spawn"), functools.partial(function, *arguments)
    deadline = None if seconds is None else time.monotonic() + seconds
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(theirs, call, deadline, log))
    with ours:
        with theirs:
            child.start()
        assert child.pid
        try:
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            if not wait([ours, child.sentinel], left):
                raise OutOfTime(f"it did not end within {seconds:.0f} s")
            fault, result = ours.recv() if ours.poll() else (_CRASHED, None)
        except EOFError:
            fault = _CRASHED
        finally:
            _kill_tree(child.pid)
            child.join(_DYING_SECONDS)
    if fault is not None:
        raise KifumillError(fault)
    return cast(Result, result)


def _answer(
    parent: Connection, call: Callable[[], object], deadline: float | None, log: Path | None
) -> None:
    """The child's whole life. It sends why it failed or None, and the result."""
    os.setsid()  # its session then names its descendants, orphans too
    die_with_parent()
    if log:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        start_logging()
        faulthandler.enable()
        if deadline:
            faulthandler.dump_traceback_later(max(0.01, deadline - time.monotonic() - 0.5))
    reply: tuple[str | None, object]
    try:
        reply = None, call()
    except Exception as error:  # the back ends' errors share no base class
        if log:
            traceback.print_exception(_with_causes(error))
        reply = one_line(error), None
    sys.stdout.flush()
    parent.send(reply)


def _with_causes(error: BaseException) -> BaseException:
    """Undo each `from None`, which spares a user the library's own error."""
    link: BaseException | None = error
    while link:
        link.__suppress_context__ = False
        link = link.__context__
    return error


def _kill_tree(leader: int) -> None:
    tree = {leader}
    with suppress(psutil.Error):
        tree |= {each.pid for each in psutil.Process(leader).children(recursive=True)}
    for pid in psutil.pids():
        with suppress(OSError):
            if pid in tree or os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
