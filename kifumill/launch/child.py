"""The program of a launcher's child: a collector, a learner, a worker or a rater.

Each imports only what its role needs, so the collector serves without waiting for Chainer.
"""

import faulthandler
import logging
import os
import threading
import time
from typing import NoReturn

from kifumill.launch.job import Job
from kifumill.launch.restarts import DONE, TRY_AGAIN, USER_MISTAKE
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.logs import is_routine, start_logging
from kifumill_core.system.process import Parent
from kifumill_core.system.signals import INTERRUPTED, exit_now, exit_on_signals, stop_on_signals

_MODEL_POLL_SECONDS = 0.2

log = logging.getLogger(__spec__.name)  # __name__ is "__main__" here


def collect(job: Job, run: RunFolder) -> None:
    """Serve workers, watch the inbox and record the run, until a signal."""
    from kifumill.monitor.recorder import record_run
    from kifumill_core.run.models import ensure_first_model
    from trainer.collector.server import run_collector
    from trainer.learner.inbox import watch_inbox

    book = None
    if job.config.selfplay.openings:
        from kifumill_core.formats.books.openings import book_of

        book = book_of(job.config.selfplay)
    _await_model_of_module(job, run)
    ensure_first_model(run, job.config)
    stop = stop_on_signals()
    threading.Thread(target=watch_inbox, args=(run, job.config, stop), daemon=True).start()
    recorder = threading.Thread(
        target=record_run, args=(run, job.config.monitor, stop), daemon=True
    )
    recorder.start()
    run_collector(run, job.config, job.bind, stop, book)
    recorder.join(3)


def _await_model_of_module(job: Job, run: RunFolder) -> None:
    """The learner makes a module's first model, so no game is played if it refuses the module."""
    network, learner = job.config.network, job.config.learner
    is_learners = (
        network.module and not network.first_model and (learner.enabled or learner.start_from)
    )
    if is_learners and not run.generations():
        log.info("waiting for the learner to make the first model of network.module")
        while not run.generations():
            time.sleep(_MODEL_POLL_SECONDS)


def learn(job: Job, run: RunFolder) -> None:
    """Train on the run's games until a signal."""
    if job.needs_ranks:
        from kifumill.launch.ranks import run_ranks

        _end_as(*run_ranks(job, stop_on_signals()))
    if job.steps:
        exit_on_signals(INTERRUPTED)
    from kifumill.launch.learner import learn_here

    if learn_here(job):
        exit_now(INTERRUPTED)


def _end_as(status: int, last_words: str) -> NoReturn:
    """End as one of the learner's ranks did, so that the launcher judges the two alike."""
    if status < 0:
        faulthandler.disable()
        os.kill(os.getpid(), -status)
    elif status and last_words:
        log.critical("%s", last_words)
    exit_now(TRY_AGAIN if status < 0 else status)


def play(job: Job, run: RunFolder) -> None:
    """Be one of the run's workers."""
    from generator.worker import run_worker

    run_worker(job.config, job.folder, job.gpu, stop := stop_on_signals(), cores=job.cores)
    if not stop.is_set():  # it has run out of start positions
        exit_now(DONE)


def rate(job: Job, run: RunFolder) -> None:
    """Rate the run's models until a signal."""
    from kifumill.ratings.rater import run_rater

    run_rater(run, job.config, job.gpu, stop_on_signals())


def main() -> int:
    """Receive the job from the launcher, and do it. Gives the exit status."""
    exit_on_signals()
    faulthandler.enable()  # so that the log shows where a library crashed
    launcher = Parent()
    launcher.addFilter(lambda record: not is_routine(record))
    start_logging(launcher)
    job = Job.from_bytes(launcher.receive_bytes())
    if job.place:
        launcher.die_together()  # or a rank would hold the learner's lock against the next start
    try:
        role = {"collector": collect, "learner": learn, "worker": play, "rater": rate}[job.role]
        role(job, RunFolder.open(job.folder))
    except (KifumillError, OSError) as error:
        if is_disk_full(error):
            log.warning("the disk is full (%s): the run goes on when there is room", error)
            return TRY_AGAIN
        log.critical("%s", error)
        return USER_MISTAKE
    return 0


if __name__ == "__main__":
    exit_now(main())
