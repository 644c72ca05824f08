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

from kifumill.launch.children import Children
from kifumill.launch.job import Job
from kifumill.launch.progress import RunDisplay
from kifumill.launch.recording import recorded_start
from kifumill.launch.supervisor import STOP_SECONDS, Child
from kifumill.machine.install import require_chainer, require_learner
from kifumill.ratings.rater import check_engine
from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.lock_check import Witness, check_locks
from kifumill_core.run.memory import play_needs, window_need
from kifumill_core.run.settings_history import Command
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from kifumill_core.system.logs import log_to_file
from kifumill_core.system.memory import Need, require_memory
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals, stop_on_signals
from kifumill_core.transport.keys import check_bind

ROUND_SECONDS = 0.05
TRIAL_SECONDS = 300.0
"""A user's mistake that a child finds within this time ends the run. Later the child is only
restarted, so that one bad GPU does not idle the others."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to start. A GPU of -1 is the CPU."""

    config: Config
    folder: Path
    bind: str
    learner_gpu: int
    worker_gpus: Sequence[int] = ()
    seconds: float | None = None
    """Counted from when play begins, or for a trainer alone from when it serves."""

    @property
    def has_goal(self) -> bool:
        """Whether it ends by itself: at its time, or when its workers have played a book."""
        plays_book = bool(self.worker_gpus) and self.config.selfplay.opening_order == "once"
        return self.seconds is not None or plays_book


def launch(plan: Plan, quiet: bool = False) -> bool:
    """Run the plan until a signal or its goal. Raises KifumillError if it failed.

    Returns whether a signal stopped it short of its goal.
    """
    exit_on_signals(INTERRUPTED if plan.has_goal else 0)
    progress = RunDisplay(quiet, waits_for_play=bool(plan.worker_gpus))
    _check(plan)
    run = RunFolder.create(plan.folder)
    check_locks(run)
    witness = Witness(run)
    with _sole_launcher(run) as children_lock, witness.testifying():
        if port := plan.config.monitor.prometheus_port:  # an earlier trainer has let go by now
            from kifumill.monitor.prometheus import check_port

            check_port(port)
        log_to_file(run.logs / "trainer.log", plan.config.storage.log_mb)
        stop = stop_on_signals()
        children = Children(run, _plan_children(plan, children_lock), plan.config.learner.essential)
        command: Command = "run" if plan.worker_gpus else "trainer"
        with recorded_start(run, plan.config, command), progress.watching(run):
            try:
                _keep_going(children, plan.seconds, progress, stop, witness)
                is_cut_short = plan.has_goal and stop.is_set()
                log.info("stopping")
            finally:
                children.stop()
        progress.summarise(run)
        if failures := "; ".join(children.failures()):
            raise KifumillError(f"{failures}: see {run.logs / 'trainer.log'}")
    return is_cut_short


def _check(plan: Plan) -> None:
    """Find a user's mistakes before there is anything to stop."""
    config = plan.config
    check_bind(plan.bind, config.delivery)
    if config.learner.enabled:
        require_learner(config, plan.folder, plan.learner_gpu)
    if plan.worker_gpus and config.evaluator.backend == "chainer":
        require_chainer()
    # The rest is slow to import, and a restarted collector should serve at once.
    if config.selfplay.openings or config.selfplay.opening_order != "random":
        from kifumill_core.formats.books.openings import book_of

        book_of(config.selfplay)  # which leaves its index for the collector
    if config.rating.share > 0:
        check_engine(config.rating)
    for gpu in set(plan.worker_gpus) - {-1}:
        from generator.evaluators.registry import check_device

        check_device(config.evaluator, gpu)
    learners = config.learner.enabled * (len(config.learner.gpus) or 1)
    require_memory(memory_needs(plan), processes=len(plan.worker_gpus) + learners)


def memory_needs(plan: Plan) -> list[Need]:
    """Of all the children together. Each checks only its own, but they share one limit."""
    config, needs = plan.config, []
    if config.learner.enabled:
        needs.append(window_need(config.learner, config.learner.max_window))
    if workers := len(plan.worker_gpus):
        from generator.selfplay.loop import games_at_once

        games = games_at_once(config.worker.at_most(max(plan.worker_gpus), worker_cores(plan)))
        needs += play_needs(games, config.search, config.worker.cache_mb, workers)
    return needs


@contextmanager
def _sole_launcher(run: RunFolder) -> Iterator[BinaryIO]:
    """Yields a lock that children inherit, so it is held until the last of them has gone."""
    if (lock := try_lock(run.path / "launcher.lock")) is None:
        raise KifumillError(f"a trainer is already running on {run.path}: stop it, or change --dir")
    with lock:
        # The children of a launcher that was killed may still be saving their work.
        if (children_lock := try_lock(run.path / "children.lock", STOP_SECONDS)) is None:
            raise KifumillError(
                f"processes of an earlier trainer still hold {run.path}: end them first"
            )
        with children_lock:
            yield children_lock


def _plan_children(plan: Plan, children_lock: BinaryIO) -> list[Child]:
    config, folder = plan.config, os.fspath(plan.folder)
    children = [
        Child("collector", Job("collector", config, folder, bind=plan.bind), 1, children_lock)
    ]
    for number, gpu in enumerate(plan.worker_gpus):
        job = Job("worker", config, folder, gpu, cores=worker_cores(plan))
        children.append(Child(f"worker {number}", job, config.evaluator.cpu_threads, children_lock))
    if config.learner.enabled:
        job = Job("learner", config, folder, plan.learner_gpu)
        threads = learner_threads(plan, usable_cores())
        children.append(Child("learner", job, threads, children_lock))
    if config.rating.share > 0:
        job = Job("rater", config, folder, plan.learner_gpu)
        children.append(Child("rater", job, 1, children_lock))
    return children


def worker_cores(plan: Plan, cores: int | None = None) -> int:
    """Each worker's share of the cores, once each of the learner's ranks has one."""
    learners = plan.config.learner.enabled * (len(plan.config.learner.gpus) or 1)
    return max(1, ((cores or usable_cores()) - learners) // len(plan.worker_gpus))


def learner_threads(plan: Plan, cores: int) -> int:
    """A learner on the CPU gets the cores that workers leave. Its matrices suit no more than 8."""
    if plan.learner_gpu >= 0:
        return 1
    taken = 0
    for gpu in plan.worker_gpus:
        threads = plan.config.worker.at_most(gpu, worker_cores(plan, cores)).threads
        taken += threads if gpu >= 0 else max(threads, plan.config.evaluator.cpu_threads)
    return max(1, min(8, (cores - taken) // (len(plan.config.learner.gpus) or 1)))


def _keep_going(
    children: Children,
    seconds: float | None,
    progress: RunDisplay,
    stop: threading.Event,
    witness: Witness,
) -> None:
    trial_end = time.monotonic() + TRIAL_SECONDS
    while seconds is None or progress.seconds < seconds:
        children.start_those_due()
        if stop.wait(ROUND_SECONDS):
            return
        if witness.fault:
            raise witness.fault
        children.tend(on_trial=time.monotonic() < trial_end)
        if children.is_hopeless or children.has_played_out:
            return
        progress.refresh()
