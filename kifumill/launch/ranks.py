"""A learner on several devices of this machine: a process for each. They live and die together."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kifumill.launch.job import Job, Place
from kifumill.launch.restarts import TRY_AGAIN, USER_MISTAKE, LearnerRestarts
from kifumill.launch.supervisor import STOP_SECONDS, Child, describe_death
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED

_ROUND_SECONDS = 0.05
_PARTING_SECONDS = 2.0
"""After one rank has ended badly, the time that the others get to say why."""
_MOST_THREADS = 8

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    """How a team ended: the exit status and last words of the rank that was the cause."""

    status: int
    last_words: str = ""


def run_ranks(job: Job, stop: threading.Event) -> Ending:
    """Do a learner's job with a rank for each of its devices, once. None outlives the call."""
    gpus = job.learner_gpus
    threads = 1 if gpus[0] >= 0 else min(_MOST_THREADS, usable_cores() // len(gpus))
    with tempfile.TemporaryDirectory(prefix="kifumill-ranks-") as folder:
        ranks = []
        for rank, gpu in enumerate(gpus):
            place = Place(rank, len(gpus), f"file://{folder}/meeting")
            own = msgspec.structs.replace(job, gpu=gpu, place=place)
            ranks.append(Child(f"rank {rank}", own, max(1, threads), None))
        try:
            for child in ranks:
                child.start_when_due()
            endings = _await_ends(ranks, stop)
        finally:
            for child in ranks:
                child.signal(signal.SIGKILL)
                child.reap(STOP_SECONDS)
    causes = [each for each in endings if each.status not in (0, TRY_AGAIN)]
    if causes and causes[0].status == USER_MISTAKE:
        raise KifumillError(causes[0].last_words)
    is_whole = stop.is_set() or not any(each.status for each in endings)
    return causes[0] if causes else Ending(0 if is_whole else TRY_AGAIN)


def keep_ranks_going(job: Job, stop: threading.Event) -> bool:
    """`run_ranks`, and again from the last checkpoint whenever a rank dies, but not for ever.

    Returns whether a signal, to this process or to a rank, stopped it short of the job's steps.
    """
    run = RunFolder.open(job.folder)
    restarts, first_step = LearnerRestarts(saved_step=run.saved_step()), run.saved_step()
    while not stop.is_set():
        steps = job.steps and max(1, first_step + job.steps - run.saved_step())
        started = time.monotonic()
        status, last_words = run_ranks(msgspec.structs.replace(job, steps=steps), stop)
        if status in (0, INTERRUPTED):
            return job.steps is not None and (status == INTERRUPTED or stop.is_set())
        restarts.note_checkpoint(run.saved_step())
        cause = "it fell silent" if status == TRY_AGAIN else describe_death(status, last_words)
        if (delay := restarts.delay_after(status, time.monotonic() - started)) is None:
            raise KifumillError(f"a rank kept dying ({cause}): see the messages above")
        log.warning("a rank was lost (%s): going on from step %d", cause, restarts.saved_step)
        stop.wait(delay)
    return job.steps is not None


def _await_ends(ranks: Sequence[Child], stop: threading.Event) -> list[Ending]:
    """In the order in which they came. A rank that outlasts a failed one is left running."""
    endings: list[Ending] = []
    deadline, has_told = float("inf"), False
    while len(endings) < len(ranks) and time.monotonic() < deadline:
        time.sleep(_ROUND_SECONDS)
        if stop.is_set() and not has_told:
            has_told = True
            for child in ranks:
                child.signal(signal.SIGTERM)
        for child in ranks:
            if (status := child.reap()) is not None:
                endings.append(Ending(status, child.last_words))
                patience = _PARTING_SECONDS if status or has_told else STOP_SECONDS
                deadline = min(deadline, time.monotonic() + patience)
    return endings + [Ending(TRY_AGAIN)] * (len(ranks) - len(endings))
