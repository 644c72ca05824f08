"""Checks what can be checked, starts the children, keeps them going, and stops them in order."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from kifumill.install import require_chainer
from kifumill.launch.job import Job
from kifumill.launch.progress import Progress
from kifumill.launch.restarts import USER_MISTAKE
from kifumill.launch.supervisor import STOP_SECONDS, Child, stop_together
from kifumill_core.address import Address
from kifumill_core.config import Config
from kifumill_core.errors import KifumillError
from kifumill_core.files import try_lock
from kifumill_core.keys import own_keys
from kifumill_core.logs import log_to_file
from kifumill_core.run_folder import RunFolder
from kifumill_core.signals import stop_on_signals

ROUND_SECONDS = 0.05
TRIAL_SECONDS = 300.0
"""A child's refusal this early ends the run. Later, one bad GPU should not idle the others."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config
    folder: Path
    bind: str
    learner_gpu: int
    worker_gpus: Sequence[int] = ()
    seconds: float | None = None
    """Counted from when play begins, or for a trainer alone from when it serves."""


def launch(plan: Plan, quiet: bool = False) -> None:
    progress = Progress(quiet, waits_for_play=bool(plan.worker_gpus))
    _check(plan)
    run = RunFolder.create(plan.folder)
    with _sole_launcher(run) as family_lock:
        if plan.config.monitor.prometheus_port:  # only now has an earlier trainer let go of it
            from kifumill.monitor.prometheus import check_port

            check_port(plan.config.monitor)
        log_to_file(run.logs / "trainer.log", plan.config.storage.log_mb)
        stop = stop_on_signals()
        collector, *others = children = _children(plan, family_lock)
        with progress.watching(run):
            try:
                _keep_going(children, plan.seconds, progress, stop)
                log.info("stopping")
            finally:
                stop_together(others)  # first, so that the collector takes their last games
                stop_together([collector])
        progress.summarise(run)
        if failures := "; ".join(child.failure for child in children if child.failure):
            raise KifumillError(f"{failures}: see {run.logs / 'trainer.log'}")


def _check(plan: Plan) -> None:
    """Find a user's mistakes before there is anything to stop."""
    config = plan.config
    Address.parse(plan.bind).check_access(config.delivery)
    if config.delivery.keys:
        own_keys(Path(config.delivery.keys), "trainer")
    if config.learner.enabled or (plan.worker_gpus and config.evaluator.backend == "chainer"):
        require_chainer()
    # The rest is slow to import, and a restarted collector should serve at once.
    if config.selfplay.openings:
        from generator.dealer import check_openings
        from kifumill_core.openings import load_openings

        check_openings(load_openings(Path(config.selfplay.openings)), config.selfplay.max_plies)
    for gpu in set(plan.worker_gpus) - {-1}:
        from generator.evaluators.loading import check_device

        check_device(config.evaluator, gpu)


@contextmanager
def _sole_launcher(run: RunFolder) -> Iterator[BinaryIO]:
    """Yields a lock that children inherit, so it is held until the last of them has gone."""
    if (lock := try_lock(run.path / "launcher.lock")) is None:
        raise KifumillError(f"a trainer is already running on {run.path}: stop it, or change --dir")
    with lock:
        deadline = time.monotonic() + STOP_SECONDS
        while (family_lock := try_lock(run.path / "children.lock")) is None:
            if time.monotonic() > deadline:
                raise KifumillError(
                    f"processes of an earlier trainer still hold {run.path}: end them first"
                )
            time.sleep(ROUND_SECONDS)  # a killed launcher's children are saving their work
        with family_lock:
            yield family_lock


def _children(plan: Plan, family_lock: BinaryIO) -> list[Child]:
    config, folder = plan.config, os.fspath(plan.folder)
    children = [
        Child("collector", Job("collector", config, folder, bind=plan.bind), 1, family_lock)
    ]
    for number, gpu in enumerate(plan.worker_gpus):
        job = Job("worker", config, folder, gpu)
        children.append(Child(f"worker {number}", job, config.evaluator.cpu_threads, family_lock))
    if config.learner.enabled:
        job = Job("learner", config, folder, plan.learner_gpu)
        children.append(Child("learner", job, learner_threads(plan, _cores()), family_lock))
    if config.rating.share > 0:
        job = Job("rater", config, folder, plan.learner_gpu)
        children.append(Child("rater", job, 1, family_lock))
    return children


def learner_threads(plan: Plan, cores: int) -> int:
    """A learner on the CPU gets the cores that workers leave. Its matrices suit no more than 8."""
    if plan.learner_gpu >= 0:
        return 1
    on_gpu, on_cpu = plan.config.worker.threads, plan.config.evaluator.cpu_threads
    taken = sum(on_gpu if gpu >= 0 else max(on_gpu, on_cpu) for gpu in plan.worker_gpus)
    return max(1, min(8, cores - taken))


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def _keep_going(
    children: Sequence[Child], seconds: float | None, progress: Progress, stop: threading.Event
) -> None:
    trial_end = time.monotonic() + TRIAL_SECONDS
    while seconds is None or progress.seconds < seconds:
        for child in children:
            child.start_when_due()
        if stop.wait(ROUND_SECONDS):
            return
        for child in children:
            if (status := child.reap()) is None:
                continue
            on_trial = time.monotonic() < trial_end and child.job.role != "rater"
            if status == USER_MISTAKE and on_trial:
                raise KifumillError(child.last_words)
            if status == USER_MISTAKE:
                log.error("%s: %s", child.name, child.last_words)
            child.plan_restart(status)
        if _is_hopeless(children):
            return
        progress.refresh()


def _is_hopeless(children: Sequence[Child]) -> bool:
    """Games are worth collecting without a learner, and with any one worker."""
    workers = [child.given_up for child in children if child.job.role == "worker"]
    return children[0].given_up or (bool(workers) and all(workers))
