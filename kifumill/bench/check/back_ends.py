"""What an evaluator or a learner gives on the device, and what it should give, from the CPU."""

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from generator.evaluators.accuracy import Answers, answer, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill.bench.check.order import Order
from kifumill.bench.devices import evaluation_speed
from kifumill.bench.learner import first_losses, training_speed
from kifumill.bench.search import search_rate
from kifumill.machine.cases import Case, agrees, cases_for, drift_from_cpu, lively_model
from kifumill.machine.diagnosis import examine_machine
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.chainer.setup import chainer_installed
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.errors import KifumillError

FP32_TOLERANCE = 1e-3
"""Rounding grows with depth. A wrong kernel is out by far more."""
_SMALL_NETWORKS = NetworkSettings(history_units=16), NetworkSettings(block="attention")
"""For comparing training with the CPU's. Together they have every kind of layer."""


def survey(order: Order) -> tuple[dict[str, str], dict[Case, str], float]:
    """The software's versions, what each missing back end lacks, and one search thread's rate."""
    software, lacks = {finding.subject: finding.detail for finding in examine_machine()}, {}
    for case in {*cases_for(order.gpu), Case(order.gpu, "torch", "fp32")}:
        try:
            case.require()
        except KifumillError as error:
            lacks[case] = str(error)
    return software, lacks, search_rate(order.config, min(order.seconds, 1.0))


def reference_threads() -> int:
    """Threads for each of the CPU's references, which run at the same time as the first cases."""
    return max(1, min(8, usable_cores() // 4))


def evaluate(
    order: Order, case: Case, with_other_block: bool
) -> tuple[Answers, dict[int, float], str]:
    """The answers to one batch, the evaluations a second by batch size, and `_other_fault`."""
    model, rows = lively_model(order.config.network), order.config.worker.batch_size
    evaluator = case.open(model, rows)
    answers = answer(evaluator, trial_leaves((), rows, seed=2))
    rates = {rows: evaluation_speed(evaluator, rows, order.seconds)}
    for size in sorted(set(order.batch_sizes) - {rows}):
        rates[size] = evaluation_speed(case.open(model, size), size, order.seconds)
    return answers, rates, _other_fault(order, case) if with_other_block else ""


def _other_fault(order: Order, case: Case) -> str:
    """Why a small network of the other kind of block answers unlike the CPU. Empty if alike."""
    is_residual = order.config.network.block == "residual"
    other = NetworkSettings(block="attention" if is_residual else "residual")
    try:
        loss = drift_from_cpu(case, lively_model(other))
        fault = "" if agrees(case, loss, FP32_TOLERANCE) else f"it differs from the CPU ({loss})"
    except KifumillError as error:
        fault = str(error)
    return fault and f"with a small {other.block} network, {fault}"


def cpu_answers(order: Order) -> Answers:
    """The right answers to the batch of `evaluate`, from ONNX Runtime in fp32."""
    exact = EvaluatorSettings(
        backend="onnxruntime", precision="fp32", cpu_threads=reference_threads()
    )
    evaluator = open_evaluator(lively_model(order.config.network), exact, -1, 16)
    return answer(evaluator, trial_leaves((), order.config.worker.batch_size, seed=2))


def learn(order: Order, settings: LearnerSettings) -> tuple[NDArray[np.float64], float]:
    """The small networks' first losses, and the samples a second with the config's network."""
    with threadpool_limits(1):
        losses = np.array([first_losses(each, settings, order.gpu) for each in _SMALL_NETWORKS])
    return losses, training_speed(order.config.network, settings, order.gpu, order.seconds)


def cpu_losses(order: Order) -> NDArray[np.float64]:
    """The losses that `learn` should give, from Chainer in fp32, or else from PyTorch."""
    rows = order.config.learner.batch_size
    exact = LearnerSettings(batch_size=rows, backend="chainer" if chainer_installed() else "torch")
    with threadpool_limits(reference_threads()):
        return np.array([first_losses(each, exact, -1) for each in _SMALL_NETWORKS])
