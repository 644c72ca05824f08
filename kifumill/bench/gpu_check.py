"""`bench check`: proves a device within a time limit, at the config's own sizes."""

import logging
import math
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from generator.evaluators.accuracy import Answers, Drift, answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill.bench.check_report import CheckReport, PlayTrial, Proof
from kifumill.bench.device_report import Speed, recommend
from kifumill.bench.devices import case_learner, case_training_speed, evaluation_speed
from kifumill.bench.learner import first_losses
from kifumill.bench.peak import flops_a_position, peak_tflops
from kifumill.bench.play_trial import play_trial
from kifumill.bench.search import search_rate
from kifumill.machine.cases import Case, OutOfTime, agrees, cases_for, in_own_process, lively_model
from kifumill.machine.diagnosis import cpu_name, examine_machine
from kifumill_core.chainer.setup import chainer_installed
from kifumill_core.config import Config
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.cuda import prepare_gpu
from kifumill_core.system.errors import KifumillError

Result = TypeVar("Result")

_RUN_OVERHEAD_SECONDS = 25.0
"""To start and stop one run."""
_WORKER_SHARE = 0.4
"""The worker's spell alone, as a share of the whole loop's."""
_LEAST_CASE_SECONDS = 10.0
_FP32_TOLERANCE = 1e-3
"""Rounding grows with depth. A wrong kernel is out by far more."""
_LOSS_TOLERANCE, _BF16_LOSS_TOLERANCE = 0.01, 0.04
_SMALL_NETWORK = NetworkSettings(history_units=16)
"""For comparing training with the CPU's. It has every kind of layer."""

log = logging.getLogger(__name__)


class _Measured(NamedTuple):
    drift: Drift
    learns_alike: bool
    rates: dict[int, float]
    """Evaluations a second, by batch size."""
    training_rate: float | None


def check_gpu(
    path: Path | None,
    overrides: Sequence[str],
    gpu: int,
    batch_sizes: Sequence[int],
    seconds: float,
    loop_seconds: float,
    limit: float,
) -> CheckReport:
    """`seconds` is for each figure, and `limit` for everything."""
    started, config = time.monotonic(), load_config(path, list(overrides))
    reserved = (1 + _WORKER_SHARE) * loop_seconds + 2 * _RUN_OVERHEAD_SECONDS
    check = _Check(config, gpu, started + limit - reserved)
    report = check.report
    report.peak_tflops = check.attempt("the matrix product", peak_tflops, gpu) or {}
    if best := check.prove_cases(sorted({*batch_sizes, config.worker.batch_size}), seconds):
        chosen = [f"evaluator.{key}={getattr(best, key)}" for key in ("backend", "precision")]
        chosen = [*overrides, *chosen, f"evaluator.cudnn={str(best.cudnn).lower()}"]
        alone = [*chosen, "learner.enabled=false", "rating.share=0"]
        report.worker = check.play("the worker", path, alone, _WORKER_SHARE * loop_seconds)
        learning = [*chosen, *_quick_start(config)]
        report.loop = report.worker and check.play("the loop", path, learning, loop_seconds)
    else:
        report.failures.append("no back end proved itself, so nothing played")
    if report.loop and not (report.loop.steps and report.loop.generation):
        report.failures.append(f"the loop played no model of its own within {loop_seconds:.0f} s")
    report.search_evals_per_second = search_rate(config, min(seconds, 1.0))
    report.recommendations = recommend(report.speeds, report.search_evals_per_second, report.cores)
    report.seconds = time.monotonic() - started
    return report


def _quick_start(config: Config) -> list[str]:
    """Short games and an early model. The network, the search and the batches stay as they are."""
    return [
        "selfplay.max_plies=16",
        "selfplay.random_plies=4",
        f"learner.start_positions={config.learner.batch_size}",
        *(f"learner.{key}=20" for key in ("publish_steps", "max_publish_steps")),
    ]


class _Check:
    def __init__(self, config: Config, gpu: int, deadline: float) -> None:
        self._config, self._gpu, self._deadline = config, gpu, deadline
        self._device = "CPU" if gpu < 0 else f"GPU {gpu}"
        self.report = CheckReport(
            machine=platform.node(),
            cores=usable_cores(),
            devices={self._device: cpu_name() if gpu < 0 else prepare_gpu(gpu).name},
            network=f"{config.network.blocks}x{config.network.channels}",
            search_evals_per_second=0.0,
            speeds=[],
            skipped=[],
            recommendations=[],
            software={finding.subject: finding.detail for finding in examine_machine()},
            gflop_a_position=flops_a_position(config.network) / 1e9,
            peak_tflops={},
            proofs=[],
            worker=None,
            loop=None,
            failures=[],
            seconds=0.0,
        )

    def attempt(self, name: str, work: Callable[..., Result], *arguments: object) -> Result | None:
        """In a process of its own. None, with the reason in the report, if it gives no result."""
        left = self._deadline - time.monotonic()
        if left < _LEAST_CASE_SECONDS:
            self.report.skipped.append(f"{name}: there was no time left, so raise --limit")
            return None
        log.info("measuring %s", name)
        try:
            return in_own_process(work, *arguments, seconds=left)
        except OutOfTime as error:
            self.report.skipped.append(f"{name}: {error}, so raise --limit")
        except KifumillError as error:
            self.report.failures.append(f"{name}: {error}")
        return None

    def prove_cases(self, sizes: Sequence[int], seconds: float) -> Case | None:
        """Gives the fastest case that agrees with the CPU."""
        config, rates = self._config, {}
        model, rows = lively_model(config.network), config.worker.batch_size
        exact = EvaluatorSettings(precision="fp32", cpu_threads=usable_cores())
        wanted = answer(open_evaluator(model, exact, -1, 16), trial_leaves((), rows, seed=2))
        for case in filter(self._is_present, cases_for(self._gpu)):
            task = case, config, model, wanted, sizes, seconds
            if measured := self.attempt(str(case), _measure, *task):
                self.report.proofs.append(proof := self._proof(case, measured))
                if proof.agrees:
                    rates[case] = proof.evals_per_second
                    self.report.speeds += self._speeds(case, measured)
                else:
                    learning = "" if measured.learns_alike else ", and its training losses do too"
                    self.report.failures.append(
                        f"{case} differs from the CPU by up to {measured.drift.largest:.2g} "
                        f"({measured.drift}){learning}"
                    )
        return max(rates, key=rates.__getitem__, default=None)

    def play(
        self, name: str, path: Path | None, overrides: Sequence[str], seconds: float
    ) -> PlayTrial | None:
        log.info("running %s for %.0f s", name, seconds)
        try:
            return play_trial(path, overrides, self._gpu, seconds)
        except KifumillError as error:
            self.report.failures.append(f"{name}: {error}")
            return None

    def _is_present(self, case: Case) -> bool:
        try:
            case.require()
        except KifumillError as error:
            self.report.skipped.append(f"{case}: {error}")
            return False
        return True

    def _proof(self, case: Case, measured: _Measured) -> Proof:
        rate, samples = measured.rates[self._config.worker.batch_size], measured.training_rate
        tflops = self.report.gflop_a_position / 1e3
        peak = self.report.peak_tflops.get(case.precision)
        kl, value_error, largest = (n if math.isfinite(n) else None for n in measured.drift)
        return Proof(
            case=str(case),
            agrees=agrees(case, measured.drift, _FP32_TOLERANCE) and measured.learns_alike,
            largest_difference=largest,
            policy_kl=kl,
            value_error=value_error,
            evals_per_second=rate,
            tflops=rate * tflops,
            share_of_peak=peak and rate * tflops / peak,
            training_samples_per_second=samples,
            training_tflops=samples and 3 * samples * tflops,  # backward costs twice forward
        )

    def _speeds(self, case: Case, measured: _Measured) -> list[Speed]:
        cudnn = case.cudnn if case.backend == "chainer" else case.gpu >= 0
        own = {self._config.worker.batch_size: measured.training_rate}
        return [
            Speed(self._device, case.backend, case.precision, cudnn, size, rate, own.get(size))
            for size, rate in measured.rates.items()
        ]


def _measure(
    case: Case, config: Config, model: bytes, wanted: Answers, sizes: Sequence[int], seconds: float
) -> _Measured:
    rates, loss = {}, Drift(math.nan, math.nan, math.nan)
    for size in sizes:
        evaluator = case.open(model, size)
        if size == config.worker.batch_size:
            loss = drift(wanted, answer(evaluator, trial_leaves((), size, seed=2)))
        rates[size] = evaluation_speed(evaluator, size, seconds)
    samples = case_training_speed(case, config.network, config.learner.batch_size, seconds)
    return _Measured(loss, _learns_alike(case, config), rates, samples)


def _learns_alike(case: Case, config: Config) -> bool:
    """Against fp32 on the CPU: in Chainer, unless only PyTorch is installed."""
    rows = config.learner.batch_size
    settings = case_learner(case, rows)
    if settings is None:
        return True
    exact = LearnerSettings(batch_size=rows, backend="chainer" if chainer_installed() else "torch")
    found = first_losses(_SMALL_NETWORK, settings, case.gpu)
    tolerance = _BF16_LOSS_TOLERANCE if settings.precision == "bf16" else _LOSS_TOLERANCE
    return np.allclose(found, first_losses(_SMALL_NETWORK, exact, -1), rtol=tolerance)
