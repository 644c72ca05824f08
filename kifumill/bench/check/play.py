"""Runs `kifumill run` for a spell, and watches it as `status` would.

Its output, and a line for each look at it, go to this process's own.
"""

import re
import statistics
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from generator.selfplay.rate_meter import WINDOW_SECONDS
from kifumill.bench.check.gauge import Gauge
from kifumill.bench.check.order import Order
from kifumill.bench.check.report import PlayTrial
from kifumill.monitor.status import read_status
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.learner import LearnerReport
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.store.verify import Verifier
from kifumill_core.system.errors import KifumillError

NO_LEARNING = ("learner.enabled=false", "rating.share=0")
_POLL_SECONDS = 0.5
_STOP_SECONDS = 35.0
"""A little more than the launcher gives its children."""
_LAG_SECONDS = 2.0
"""A worker's first moments are slow, and its report is a little old when we read it."""
_STEADY_LOOKS = 6
_PUBLISH_STEPS = 50
_TROUBLE = re.compile(r"Traceback.*\n(?:.*:   .*\n)*(?P<error>.*)|.*restarting it.*")
"""A traceback's own lines are indented after the child's name, and the next is the error."""


class _Look(NamedTuple):
    seconds: float
    """Since the command."""
    worker: WorkerReport
    learner: LearnerReport | None
    utilisation: float | None


def play_alone(order: Order, scratch: Path) -> PlayTrial:
    """A worker with the config's own settings, and no learner beside it."""
    return _play(order, scratch, NO_LEARNING, learns=False)


def play_loop(order: Order, scratch: Path, backend: str) -> PlayTrial:
    """Short games and an early model. The network, the search and the batches stay as they are."""
    learner = order.config.learner
    settings = [
        "learner.enabled=true",
        f"learner.backend={backend}",
        *["learner.precision=auto"] * (backend == "chainer" and learner.precision == "bf16"),
        "selfplay.max_plies=16",
        "selfplay.random_plies=4",
        f"learner.start_positions={learner.batch_size}",
        f"learner.publish_steps={min(learner.publish_steps, _PUBLISH_STEPS)}",
    ]
    return _play(order, scratch, settings, learns=True)


def _play(order: Order, scratch: Path, settings: Sequence[str], learns: bool) -> PlayTrial:
    run = RunFolder.create(scratch / "run")
    process = order.start(["run", "--dir", run.path], settings)
    try:
        looks, steady = _watch(order, run, process, learns)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    if process.returncode is None:
        raise KifumillError("the run did not stop when it was told to")
    if trouble := _trouble(run):
        raise KifumillError(f"the run logged: {trouble}")
    if process.returncode or not looks:
        raise KifumillError(f"the run ended with status {process.returncode}")
    if problem := next(Verifier(run).problems(), None):
        raise KifumillError(f"its games are damaged: {problem.reason}")
    return _summary(run, looks, steady or looks[-1:])


def _watch(
    order: Order, run: RunFolder, process: "subprocess.Popen[bytes]", learns: bool
) -> tuple[list[_Look], list[_Look]]:
    """Each look at play, and those whose rates cover only the time when all was at work."""
    gauge, began, at_work = Gauge(order.gpu), time.monotonic(), None
    looks: list[_Look] = []
    steady: list[_Look] = []
    while process.poll() is None and not _trouble(run):
        time.sleep(_POLL_SECONDS)
        status, now = read_status(run), time.monotonic() - began
        if status.playing:
            looks.append(look := _Look(now, status.playing[0], status.learner, gauge.utilisation()))
            print(f"{now:.1f} s: {_describe(look)}", flush=True)
            if at_work is None and (not learns or (look.learner and look.learner.step)):
                at_work = now
            if at_work is not None and now >= at_work + WINDOW_SECONDS + _LAG_SECONDS:
                steady.append(look)
            if len(steady) >= _STEADY_LOOKS and (look.worker.generation or not learns):
                break
        if looks and now >= looks[0].seconds + order.loop_seconds:
            break
    return looks, steady


def _trouble(run: RunFolder) -> str:
    """The first sign that a child has died. The launcher restarts it, which would hide that."""
    with suppress(FileNotFoundError):
        if found := _TROUBLE.search((run.logs / "trainer.log").read_text(errors="replace")):
            return found["error"] or found[0]
    return ""


def _describe(look: _Look) -> str:
    text = f"{look.worker}, device {look.worker.device_busy:.1%} busy"
    if look.utilisation is not None:
        text += f", kernels {look.utilisation:.0%}"
    if learner := look.learner:
        text += f"; {learner.state}, step {learner.step}, {learner.samples_per_second:,.0f}/s"
    return text


def _summary(run: RunFolder, looks: Sequence[_Look], steady: Sequence[_Look]) -> PlayTrial:
    status, workers = read_status(run), [look.worker for look in steady]
    learner = status.learner
    used = [look.utilisation for look in steady if look.utilisation is not None]
    trained = [look.learner.samples_per_second for look in steady if look.learner]
    return PlayTrial(
        device=looks[-1].worker.device,
        seconds=looks[-1].seconds - looks[0].seconds,
        evals_per_second=statistics.median(each.evaluations_per_second for each in workers),
        batch_fill=statistics.median(each.batch_fill for each in workers),
        device_busy=statistics.median(each.device_busy for each in workers),
        gpu_utilisation=statistics.fmean(used) if used else None,
        games=status.games,
        steps=learner.step if learner else 0,
        generation=looks[-1].worker.generation,
        positions_per_second=statistics.median(each.positions_per_second for each in workers),
        learner=learner.device if learner else "",
        samples_per_second=statistics.median(trained) if trained else None,
        fallback=looks[-1].worker.fallback,
        start_seconds=looks[0].seconds,
    )
