"""A learner's process from start to end: its back end, its feed, and its place in the team."""

import logging
import threading
from contextlib import closing
from functools import partial
from typing import NamedTuple

import msgspec

from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.lock_check import check_locks
from kifumill_core.run.memory import window_need
from kifumill_core.run.models import ensure_first_model
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.store.reader import read_totals
from kifumill_core.system.memory import require_memory
from kifumill_core.system.pauses import StoppedWhileFullError
from trainer.backends.protocol import Backend
from trainer.backends.registry import open_backend, open_module
from trainer.backends.splitting import SplittingBackend
from trainer.backends.team import Solo, Team
from trainer.learner.beginning import Beginning
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.feeds.archive import ArchiveFeed, archive_capacity
from trainer.learner.feeds.feed import Feed, Share
from trainer.learner.feeds.files import FileFeed, TeacherData
from trainer.learner.feeds.live import LiveFeed
from trainer.learner.loop import Learner
from trainer.learner.module_beginning import ModuleBeginning
from trainer.learner.process import LearnerProcess
from trainer.learner.publisher import GatingMatch, Publisher
from trainer.learner.rank import Rank
from trainer.learner.saver import Saver
from trainer.learner.trial import follow_trial, lead_trial

log = logging.getLogger(__name__)


class _Task(NamedTuple):
    run: RunFolder
    config: Config
    stop: threading.Event
    steps: int | None
    data: TeacherData | None
    team: Team
    gpu: int
    backend: Backend | None


def run_learner(
    run: RunFolder,
    config: Config,
    gpu: int,
    stop: threading.Event,
    steps: int | None = None,
    match: GatingMatch | None = None,
    *,
    data: TeacherData | None = None,
    team: Team | None = None,
    backend: Backend | None = None,
) -> None:
    """Learn from games as they arrive until `stop`, or take `steps` on all that the run holds.

    With `data`, the steps are taken on those files instead. With a `team`, every rank calls this.
    A `backend` takes the place of the one that the config names.
    """
    team = team or Solo()
    config.learner.check_ranks(team.size)
    task = _Task(run, config, stop, steps, data, team, gpu, backend)
    if team.rank == 0:
        _lead(task, match)
    else:
        _follow(task)


def _follow(task: _Task) -> None:
    settings, team = task.config.learner, task.team
    module = open_module(task.config.network, task.gpu)  # as this rank's own settings name it
    backend = task.backend or open_backend(settings, task.gpu, team.size, module=module)
    if progress := team.broadcast(b""):
        rank = _new_rank(task, backend, msgspec.json.decode(progress, type=LearnerProgress))
        if isinstance(backend, SplittingBackend):
            follow_trial(backend, team, settings.batch_size)
        with rank.working():
            rank.follow()


def _lead(task: _Task, match: GatingMatch | None) -> None:
    run, config, stop, steps, _, team, gpu, backend = task
    process = LearnerProcess(run, config, stop)
    report, rank = process.report, None
    if steps is not None or team.size > 1:
        check_locks(run)
    try:
        with process.sole_learner():
            module = open_module(config.network, gpu)
            beginning = ModuleBeginning(run, config, module) if module else Beginning(run, config)
            is_foreign = beginning.is_foreign
            backend = backend or open_backend(config.learner, gpu, team.size, is_foreign, module)
            ranks = f", as the first of {team.size} ranks" * (team.size > 1)
            report.device = backend.description + ranks
            process.with_space(ensure_first_model, run, config, beginning.first_model)
            team.broadcast(msgspec.json.encode(beginning.progress))
            rank = _new_rank(task, backend, beginning.progress)
            check = partial(module.check, beside_work=backend.on_gpu) if module else None
            publisher = Publisher(process, match, check)
            saver = Saver(process, backend, publisher)
            learner = Learner(process, rank, beginning, saver)
            if isinstance(backend, SplittingBackend):  # any other has no device to try
                trials = partial(beginning.trial_checkpoints, steps is None)
                lead_trial(backend, team, config.learner.batch_size, trials)
            if steps is not None:  # a live learner's settings are recorded by its launcher
                remember_settings(run, config, "train", read_totals(run).games)
            log.info("learning with %s, from step %d", report.device, beginning.progress.step)
            beginning.announce(steps is None)
            with rank.working(), closing(saver), publisher.open():
                learner.learn(steps)
    except StoppedWhileFullError:
        log.warning("stopped with the disk still full: the next start takes the last checkpoint")
    if rank is None:
        team.broadcast(b"")
    else:
        rank.dismiss()


def _new_rank(task: _Task, backend: Backend, progress: LearnerProgress) -> Rank:
    feed = _new_feed(task, progress)
    return Rank(task.team, backend, feed, task.config.learner, progress, task.stop)


def _new_feed(task: _Task, progress: LearnerProgress) -> Feed:
    settings, share = task.config.learner, Share(task.team.rank, task.team.size)
    if task.data:
        history = read_learner_history(task.run)
        earlier = history[-1].positions if history else 0
        return FileFeed(task.data, settings, progress.feed, share, progress.network.seed, earlier)
    live = task.steps is None
    capacity = settings.max_window if live else archive_capacity(task.run, settings)
    require_memory([window_need(settings, share.of(capacity))])
    return (LiveFeed if live else ArchiveFeed)(task.run, settings, progress.feed, share)
