"""The check's cases: their order, their time bounds, and how each one's result is judged."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from generator.evaluators.accuracy import drift
from kifumill.bench.check import back_ends, commands
from kifumill.bench.check.order import Order
from kifumill.bench.check.play import play_alone, play_loop
from kifumill.bench.check.processes import Processes
from kifumill.bench.check.report import CheckReport, LearnerProof, Proof
from kifumill.bench.check.swap import swap_models
from kifumill.bench.device_report import recommend
from kifumill.bench.devices import case_learner, case_speed
from kifumill.bench.peak import peak_tflops
from kifumill.machine.cases import Case, agrees, cases_for
from kifumill_core.config.evaluator import Backend
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.system.errors import KifumillError

_START_SECONDS = 75.0
"""For a case to load its libraries and tune their kernels, with cold caches."""
_BUILD_SECONDS = 120.0
"""More for a TensorRT engine, or for the first command, which may try every back end."""
_LOSS_TOLERANCE, _BF16_LOSS_TOLERANCE = 0.01, 0.04
_DEFAULT_GPU_CASES = 5
"""How many of `cases_for` a run may use by default. They are checked first."""
_LEARNERS: tuple[Backend, ...] = ("chainer", "torch")

_ANSWERS, _LOSSES, _SCORES = "the CPU's answers", "the CPU's losses", "the CPU's scores"


class Step(NamedTuple):
    """One case of the check."""

    name: str
    run: Callable[[], None]
    """Adds what it measures to the report, and raises KifumillError if the case fails."""
    needs: Case | None = None
    """A back end that must be installed."""
    reference: str = ""
    """The name of the CPU's result that it is compared with, if any."""


class Cases:
    """`steps` holds the cases, the most valuable first. None needs another to have run."""

    def __init__(self, order: Order, report: CheckReport, processes: Processes) -> None:
        self._order, self.report, self._processes = order, report, processes
        self._references: dict[str, Future[Any]] = {}
        self._survey: Future[Any] | None = None
        self._lacks: dict[Case, str] = {}
        self._rates: dict[Case, dict[int, float]] = {}
        self._training_rates: dict[str, float] = {}
        """Samples a second, by the name of the evaluator case with the nearest learner."""
        self._has_played = False
        every = cases_for(order.gpu)
        self._usual = usual = every if order.gpu < 0 else every[:_DEFAULT_GPU_CASES]
        self.steps = [
            Step("matrix product", self._multiply),
            *self._back_end_steps(usual),
            Step("worker alone", self._play_alone),
            *(
                Step(f"loop {name}", partial(self._loop, name), Case(order.gpu, name, "fp32"))
                for name in _LEARNERS
            ),
            Step("relabel", self._relabel, reference=_SCORES),
            Step("model swap", self._swap),
            Step("match", self._match),
            *self._back_end_steps(every[len(usual) :]),
        ]

    def prepare(self, chosen: Sequence[Step]) -> None:
        """Start all that the CPU can work out while the device is busy."""
        beside, wanted = self._processes.beside, {step.reference for step in chosen}
        self._survey = beside("the survey of the software", back_ends.survey)
        if _ANSWERS in wanted:
            self._references[_ANSWERS] = beside(_ANSWERS, back_ends.cpu_answers)
        if _LOSSES in wanted:
            self._references[_LOSSES] = beside(_LOSSES, back_ends.cpu_losses)
        if _SCORES in wanted:
            folder = self._processes.new_folder()
            self._references[_SCORES] = beside(_SCORES, commands.cpu_scores, folder)

    def lack_of(self, step: Step) -> str:
        """Why the case's back end counts as not installed. Empty if it is there."""
        if step.needs is None:
            return ""
        self.take_survey(wait=True)
        return self._lacks.get(step.needs, "")

    def take_survey(self, wait: bool) -> None:
        """Put the survey of the software in the report. If it failed, every back end is tried."""
        if self._survey and (wait or self._survey.done()):
            survey, self._survey, report = self._survey, None, self.report
            try:
                report.software, self._lacks, report.search_evals_per_second = survey.result()
            except KifumillError as error:
                report.failures.append(str(error))

    def sum_up(self) -> None:
        """Bring up to date the parts of the report that join several cases."""
        self.take_survey(wait=False)
        report, (device,) = self.report, self.report.devices
        for proof in report.proofs:
            if samples := self._training_rates.get(proof.case):
                proof.training_samples_per_second = samples
                proof.training_tflops = self._training_tflops(samples)
        report.speeds = []
        for case, rates in self._rates.items():
            trained = {self._order.config.worker.batch_size: self._training_rates.get(str(case))}
            report.speeds += [
                case_speed(case, device, size, rate, trained.get(size))
                for size, rate in rates.items()
            ]
        if thread_rate := report.search_evals_per_second:
            report.recommendations = recommend(report.speeds, thread_rate, report.cores)

    def _back_end_steps(self, cases: Sequence[Case]) -> list[Step]:
        steps = [
            Step(f"evaluator {case}", partial(self._evaluate, case), case, _ANSWERS)
            for case in cases
        ]
        for case in cases:
            if settings := case_learner(case, self._order.config.learner.batch_size):
                name = str(case).replace(case.precision, settings.precision)
                learn = partial(self._learn, case, name, settings)
                steps.append(Step(f"learner {name}", learn, case, _LOSSES))
        return steps

    def _multiply(self) -> None:
        self.report.peak_tflops = self._processes.run(_START_SECONDS, _peak_tflops)

    def _evaluate(self, case: Case) -> None:
        order, report = self._order, self.report
        each_size = 2 * order.seconds + _BUILD_SECONDS * (case.backend == "tensorrt")
        bound = _START_SECONDS + each_size + len(order.batch_sizes) * (each_size + 15)
        with_both = case in self._usual and _is_quick_and_in_floats(case)
        answers, rates, fault = self._processes.run(bound, back_ends.evaluate, case, with_both)
        loss = drift(self._references[_ANSWERS].result(), answers)
        kl, value_error, largest = (n if math.isfinite(n) else None for n in loss)
        rate, peak = rates[order.config.worker.batch_size], report.peak_tflops.get(case.precision)
        tflops = rate * report.gflop_a_position / 1e3
        alike = agrees(case, loss, back_ends.FP32_TOLERANCE)
        share = peak and tflops / peak
        report.proofs.append(Proof(str(case), alike, largest, kl, value_error, rate, tflops, share))
        if not alike:
            raise KifumillError(f"it differs from the CPU by up to {loss.largest:.2g} ({loss})")
        self._rates[case] = rates
        if fault:
            raise KifumillError(fault)

    def _learn(self, case: Case, name: str, settings: LearnerSettings) -> None:
        bound = 1.5 * _START_SECONDS + 2 * self._order.seconds  # CuPy compiles each kernel
        losses, rate = self._processes.run(bound, back_ends.learn, settings)
        wanted = self._references[_LOSSES].result()
        error = float((np.abs(losses - wanted) / np.maximum(np.abs(wanted), 1e-6)).max())
        alike = error <= (_BF16_LOSS_TOLERANCE if settings.precision == "bf16" else _LOSS_TOLERANCE)
        finite = error if math.isfinite(error) else None
        self.report.learners.append(
            LearnerProof(name, alike, finite, rate, self._training_tflops(rate))
        )
        if not alike:
            self._processes.note(f"losses:\n{losses}\non the CPU:\n{wanted}")
            raise KifumillError(f"its losses differ from the CPU's by up to {error:.1%}")
        self._training_rates[str(case)] = rate

    def _training_tflops(self, samples: float) -> float:
        return 3 * samples * self.report.gflop_a_position / 1e3  # backward costs twice forward

    def _command(self, seconds: float, work: Callable[..., Any], *arguments: object) -> Any:
        """Work that uses the config's own evaluator, for `seconds` once that is loaded."""
        bound = _START_SECONDS + seconds + _BUILD_SECONDS * (not self._has_played)
        result = self._processes.run(bound, work, self._processes.new_folder(), *arguments)
        self._has_played = True
        return result

    def _play_alone(self) -> None:
        self.report.worker = trial = self._command(self._order.loop_seconds, play_alone)
        if not trial.evals_per_second:
            raise KifumillError("it evaluated nothing")

    def _loop(self, backend: str) -> None:
        seconds, report = self._order.loop_seconds, self.report
        report.loops[backend] = trial = self._command(seconds, play_loop, backend)
        report.loop = report.loop or trial
        if not (trial.steps and trial.generation):
            raise KifumillError(f"it played no model of its own within {seconds:.0f} s")

    def _relabel(self) -> None:
        found = self._command(20 * self._order.seconds, commands.relabel)
        trial = commands.compare_scores(found, self._references[_SCORES].result())
        self.report.relabel = trial
        if not trial.agrees:
            raise KifumillError(
                f"its scores differ from the CPU's by up to {trial.largest_score_difference}"
            )

    def _swap(self) -> None:
        self.report.swap = self._command(20 + self._order.seconds, swap_models)

    def _match(self) -> None:
        self.report.match = self._command(20, commands.match)


def _is_quick_and_in_floats(case: Case) -> bool:
    """TensorRT would have to build a second engine. In integers, a model may rightly fall back."""
    return case.backend != "tensorrt" and not case.precision.startswith("int")


def _peak_tflops(order: Order) -> dict[str, float]:
    return peak_tflops(order.gpu)
