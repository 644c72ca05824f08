"""Measures evaluation and training on each device, back end, precision and batch size."""

import logging
import platform
import statistics
from collections.abc import Sequence

import msgspec

from generator.evaluators.interface import Evaluator
from generator.evaluators.speed import evaluation_rates
from generator.evaluators.table import BACK_ENDS
from kifumill.bench.device_report import DeviceReport, Speed, recommend
from kifumill.bench.learner import training_speed
from kifumill.bench.search import search_rate
from kifumill.machine.cases import Case, cases_for
from kifumill.machine.diagnosis import cpu_name
from kifumill.machine.own_process import in_own_process
from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.cuda import load_library, prepare_gpu, visible_gpus
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

CPU_BATCH_SIZES = (8, 16, 32, 64)
GPU_BATCH_SIZES = (128, 256, 512, 1024, 2048)

log = logging.getLogger(__name__)


def bench_devices(
    config: Config, gpus: Sequence[int], batch_sizes: Sequence[int], seconds: float
) -> DeviceReport:
    """`seconds` is for each figure. Empty `gpus` or `batch_sizes` stand for all that suit."""
    gpus = gpus or [-1, *range(len(visible_gpus()) if load_library("libcuda.so.1") else 0)]
    report = blank_report(config.network, gpus)
    for gpu, device in zip(gpus, report.devices, strict=True):
        sizes = batch_sizes or (CPU_BATCH_SIZES if gpu < 0 else GPU_BATCH_SIZES)
        for case in cases_for(gpu):
            log.info("measuring %s on %s", case, device)
            try:
                measured, fault = in_own_process(
                    _measure, case, device, config.network, sizes, seconds
                )
            except KifumillError as error:
                measured, fault = [], str(error)
            report.speeds += measured
            report.skipped += [f"{device}, {case}: {fault}"] if fault else []
    report.search_evals_per_second = thread_rate = search_rate(config, seconds)
    report.recommendations = recommend(report.speeds, thread_rate, report.cores)
    return report


def blank_report(network: NetworkSettings, gpus: Sequence[int]) -> DeviceReport:
    """A report that describes this machine and these devices, and has no measurement yet."""
    names = {gpu: cpu_name() if gpu < 0 else prepare_gpu(gpu).name for gpu in gpus}
    return DeviceReport(
        machine=platform.node(),
        cores=usable_cores(),
        devices={"CPU" if gpu < 0 else f"GPU {gpu}": name for gpu, name in names.items()},
        network=f"{network.blocks}x{network.channels}",
        search_evals_per_second=0.0,
        speeds=[],
        skipped=[],
        recommendations=[],
    )


def _measure(
    case: Case, device: str, network: NetworkSettings, batch_sizes: Sequence[int], seconds: float
) -> tuple[list[Speed], str]:
    """The speeds up to the first batch size that fails, and why it failed."""
    model = random_model(network, seed=0)
    speeds: list[Speed] = []
    for size in sorted(set(batch_sizes)):
        try:
            evaluations = evaluation_speed(case.open(model, size), size, seconds)
            learner = case_learner(case, size)
            samples = training_speed(network, learner, case.gpu, seconds) if learner else None
        except Exception as error:  # such as running out of memory, in any back end's words
            return speeds, f"from batch {size}, " * bool(speeds) + one_line(error)
        speeds.append(case_speed(case, device, size, evaluations, samples))
    return speeds, ""


def case_speed(case: Case, device: str, size: int, rate: float, samples: float | None) -> Speed:
    """A case's row in a report."""
    cudnn = case.cudnn if case.reads("cudnn") else case.gpu >= 0
    kind = case.convolutions if case.reads("convolutions") and case.gpu >= 0 else ""
    return Speed(device, case.backend, case.precision, cudnn, size, rate, samples, kind)


def evaluation_speed(evaluator: Evaluator, size: int, seconds: float) -> float:
    """Evaluations a second, in the median round."""
    return statistics.median(evaluation_rates(evaluator, size, seconds))


def case_learner(case: Case, size: int) -> LearnerSettings | None:
    """The settings of the learner that is nearest to this evaluator, or None if there is none."""
    precision = dict(BACK_ENDS[case.backend].learner_precisions).get(case.precision)
    if not precision or size < 2 or case.convolutions != "fused":  # a learner has only one kind
        return None
    mode = {"backend": case.backend, "precision": precision, "cudnn": case.cudnn}
    return msgspec.convert({**mode, "batch_size": size}, LearnerSettings)
