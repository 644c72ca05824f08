"""Takes the chosen cases in turn within the time limit, and saves the report after each."""

import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from kifumill.bench.check.cases import Cases, Step
from kifumill.bench.check.gauge import Gauge
from kifumill.bench.check.order import Order
from kifumill.bench.check.processes import Processes
from kifumill.bench.check.report import CheckReport, Outcome, State
from kifumill.bench.device_report import report_json
from kifumill.bench.devices import blank_report
from kifumill.bench.peak import flops_a_position
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from kifumill_core.system.process import ChildTimeoutError
from kifumill_core.system.text import one_line

_LEAST_CASE_SECONDS = 10.0

log = logging.getLogger(__name__)


def run_check(order: Order, only: Sequence[str], limit: float, save: Path | None) -> CheckReport:
    """`limit` is in seconds. Without `save`, a failed case's log goes to standard error."""
    blank = blank_report(network := order.config.network, [order.gpu])
    report = CheckReport(**asdict(blank), gflop_a_position=flops_a_position(network) / 1e9)
    with tempfile.TemporaryDirectory(
        prefix="kifumill-check-", ignore_cleanup_errors=True
    ) as scratch:
        log_path = Path(f"{str(save).removesuffix('.json')}.log") if save else Path(scratch, "log")
        processes = Processes(order, Path(scratch), log_path, limit)
        cases = Cases(order, report, processes)
        asked = {words: matching(cases.steps, words) for words in only}
        if log_path.exists() and (earlier := log_path.read_bytes()) and b"==== " not in earlier:
            raise KifumillError(f"{log_path} is not a check's log: give another name to --save")
        log_path.write_bytes(b"")
        _Check(cases, processes, Gauge(order.gpu), save).run(asked)
    return report


def matching(steps: Sequence[Step], words: str) -> list[Step]:
    """The cases whose names hold all the words. Raises if there is none."""
    wanted = words.lower().split()
    found = [step for step in steps if all(word in step.name.lower() for word in wanted)]
    if not (wanted and found):
        names = ", ".join(step.name for step in steps)
        raise KifumillError(f"--only {words!r} matches no case: give words from one of {names}")
    return found


class _Check:
    def __init__(self, cases: Cases, processes: Processes, gauge: Gauge, save: Path | None) -> None:
        self._cases, self._processes, self._gauge, self._path = cases, processes, gauge, save
        self._report, self._started = cases.report, time.monotonic()
        self._idle_mb = gauge.memory_mb()
        if self._idle_mb is None and "CPU" not in self._report.devices:
            self._report.skipped.append("GPU memory: the driver's libnvidia-ml.so.1 gives none")

    def run(self, asked: dict[str, list[Step]]) -> None:
        """`asked` holds the cases of each `--only`. With none, all are run."""
        names = {step.name for steps in asked.values() for step in steps}
        chosen = [step for step in self._cases.steps if step.name in names or not asked]
        outcomes = {step.name: Outcome(step.name) for step in chosen}
        self._report.cases = list(outcomes.values())
        self._save()
        self._cases.prepare(chosen)
        for step in chosen:
            self._take(step, outcomes[step.name])
            self._save()
        for words, steps in asked.items():
            if all(outcomes[step.name].state == "not installed" for step in steps):
                self._report.failures.append(f"--only {words!r} asks for what is not installed")
        self._cases.take_survey(wait=True)
        self._save()

    def _take(self, step: Step, outcome: Outcome) -> None:
        if self._processes.seconds_left < _LEAST_CASE_SECONDS:
            self._fail(outcome, "no time", "there was no time left, so raise --limit")
        elif lack := self._cases.lack_of(step):
            outcome.state = "not installed"
            self._report.skipped.append(f"{step.name}: {lack}")
        else:
            outcome.state, began = "running", time.monotonic()
            self._save()
            log.info("%s ...", step.name)
            log_start = self._processes.note(f"==== {step.name}")
            with self._gauge.watching_memory() as readings:
                has_passed = self._attempt(step, outcome)
            outcome.seconds = time.monotonic() - began
            if readings and self._idle_mb is not None:
                outcome.gpu_memory_mb = max(0, max(readings) - self._idle_mb)
            verdict = f"{step.name}: {outcome.state} in {outcome.seconds:.0f} s"
            self._processes.note(f"==== {verdict}\n")
            if not (has_passed or self._path):
                print(self._processes.log_from(log_start), file=sys.stderr)
            log.info("%s", verdict)

    def _attempt(self, step: Step, outcome: Outcome) -> bool:
        try:
            step.run()
            outcome.state = "passed"
        except ChildTimeoutError as error:
            advice = ", so raise --limit" * (self._processes.seconds_left <= 0)
            self._fail(outcome, "timed out", f"{error}{advice}")
        except KifumillError as error:
            self._fail(outcome, "failed", str(error))
        except Exception as error:  # one case's odd result must not cost the rest
            self._processes.note(traceback.format_exc())
            self._fail(outcome, "failed", one_line(error))
        return outcome.state == "passed"

    def _fail(self, outcome: Outcome, state: State, reason: str) -> None:
        outcome.state = state
        self._report.failures.append(failure := f"{outcome.name}: {reason}")
        self._processes.note(failure)
        log.error("%s", failure)

    def _save(self) -> None:
        self._cases.sum_up()
        self._report.seconds = time.monotonic() - self._started
        if self._path:
            write_atomic(self._path, report_json(self._report))
