"""The warnings of `kifumill status`. Each rule is given its facts, and reads no file or clock."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal

import msgspec

from kifumill.arena.wilson import wilson_interval
from kifumill.monitor.recent import RecentPlay
from kifumill.monitor.status import RunStatus
from kifumill_core.run.decisions import Decision
from kifumill_core.run.ratings import Doubling
from kifumill_core.run.reports.collector import WorkerContact
from kifumill_core.run.reports.worker import PLAYING
from kifumill_core.store.extent import Loss

Kind = Literal[
    "learning_stopped",
    "failing_process",
    "lost_games",
    "missing_batches",
    "rejected_batches",
    "refused_connections",
    "silent_worker",
    "stale_models",
    "precision",
    "opponent",
    "learner_behind",
    "plateau",
    "repeated_games",
    "lopsided",
]

STALE_SECONDS = 300.0
"""Time enough to fetch a model and build a TensorRT engine for it."""
OVERDUE_GAPS = 5
LEAST_SAMPLES_PER_POSITION = math.log(2)
"""Samples are drawn at random, so with fewer, most positions are never drawn."""
MOST_REPEATS = 0.05
FAIR_SHARES = (0.4, 0.6)
_Z = 3.29  # 99.9%, since whoever watches a run tests it again and again
_LEAST_REPEATS = 5
_NAMED_WORKERS = 3
_IDLE = ("stopped", "silent", "failing")


class Alarm(msgspec.Struct, frozen=True):
    """One warning: a fixed kind for programs, and a line for people."""

    kind: Kind
    message: str


def failures(status: RunStatus, now: float) -> Iterator[Alarm]:
    """Processes that keep dying or have hung."""
    for trouble in status.troubles:
        kind: Kind = "learning_stopped" if trouble.child == "learner" else "failing_process"
        yield Alarm(kind, f"{trouble.message}: see logs/trainer.log")
    # Only a serving collector shows how far the learner's clock is from ours. Without one, a
    # report that looks old may be new.
    if status.address and status.learner and status.learner.state == "silent":
        yield Alarm(
            "learning_stopped",
            f"learning has stopped: no word for {brief_time(now - status.learner.updated)} from "
            "the learner, which is suspended or hung: continue it, or kill it to have it restarted",
        )


def lost_games(losses: Sequence[Loss]) -> Iterator[Alarm]:
    """Games that are gone from the shards, and have not been written off."""
    if count := sum(loss.games for loss in losses if not loss.written_off):
        yield Alarm(
            "lost_games",
            f"{count:,} games are gone from shards that were cut or cleared: run `kifumill verify`",
        )


def undelivered(status: RunStatus) -> Iterator[Alarm]:
    """Game batches and workers that did not get into the run."""
    if count := status.missing_batches:
        yield Alarm(
            "missing_batches",
            f"{count:,} acknowledged batches are no longer in the run, as after a restore from a "
            "backup: see logs/trainer.log",
        )
    if count := status.rejected_batches:
        yield Alarm(
            "rejected_batches",
            f"{count:,} batches were rejected, so their games are not in the run: "
            "logs/trainer.log says why",
        )
    if count := status.refused_connections:
        yield Alarm(
            "refused_connections",
            f"{count:,} connections were refused for want of descriptors: raise `ulimit -Hn`",
        )


def silent_workers(status: RunStatus, now: float) -> Iterator[Alarm]:
    """Workers that went quiet without saying that they stop."""
    if silent := status.silent_workers:
        seconds = now - max(worker.last_contact for worker in silent)
        yield Alarm(
            "silent_worker",
            f"no word for {brief_time(seconds)} from {_names(silent)}: see worker.log in the spool",
        )


def stale_workers(status: RunStatus, outdated_seconds: Mapping[int, float]) -> Iterator[Alarm]:
    """`outdated_seconds` gives, by generation, how long a newer model has been out."""
    stale = [
        worker
        for worker in status.workers
        if worker.report.state == PLAYING
        and outdated_seconds.get(worker.report.generation, 0.0) > STALE_SECONDS
    ]
    if stale:
        oldest = min(worker.report.generation for worker in stale)
        yield Alarm(
            "stale_models",
            f"model {status.generation} is out, but play goes on with models as old as {oldest} "
            f"on {_names(stale)}: see worker.log in the spool",
        )


def higher_precision(status: RunStatus) -> Iterator[Alarm]:
    """Workers whose model failed its check at the precision that was asked for."""
    if slowed := [worker for worker in status.workers if worker.report.fallback]:
        report = slowed[0].report
        yield Alarm(
            "precision",
            f"play is slower on {_names(slowed)}, where model {report.generation} "
            f"{report.fallback}",
        )


def failing_opponents(status: RunStatus) -> Iterator[Alarm]:
    """Workers that cannot play against an engine, or have lost games to its failures."""
    if unable := [worker for worker in status.workers if worker.report.opponent_fault]:
        fault = unable[0].report.opponent_fault
        yield Alarm("opponent", f"an opponent gets no games on {_names(unable)}: {fault}")
    elif hit := [each for each in status.workers if each.report.opponent_games_discarded]:
        count = sum(worker.report.opponent_games_discarded for worker in hit)
        yield Alarm(
            "opponent",
            f"{count:,} games against engines were discarded on {_names(hit)}: "
            "see worker.log in the spool",
        )


def overdue_model(status: RunStatus, age: float, published_at: Sequence[int]) -> Iterator[Alarm]:
    """`published_at` holds the run's positions at each of the learner's latest models.

    Positions measure the wait, so that the days for which a run lay stopped do not count.
    """
    if not status.playing or age <= STALE_SECONDS or not published_at:
        return
    usual = max((later - earlier for earlier, later in pairwise(published_at)), default=0)
    waited = status.positions - published_at[-1]
    if waited > OVERDUE_GAPS * (usual or published_at[-1]):
        yield Alarm(
            "stale_models",
            f"no new model for {brief_time(age)} and {waited:,} positions: see logs/trainer.log",
        )


def learner_behind(status: RunStatus) -> Iterator[Alarm]:
    """Games arrive so much faster than the learner trains that most are wasted."""
    learner = status.learner
    if learner is None or learner.state in _IDLE:
        return
    samples = learner.samples_per_position
    if samples < min(LEAST_SAMPLES_PER_POSITION, learner.wanted_per_position / 2):
        yield Alarm(
            "learner_behind",
            f"the learner is behind the games, and never trains on {math.exp(-samples):.0%} of "
            "their positions: give it more or faster devices, or raise search.simulations",
        )


def is_growing(status: RunStatus, in_force: Decision | None) -> bool:
    """Whether a grown network has yet to take over, and has had less than a doubling to do so.

    No model is due meanwhile, and the smaller one plays faster than the larger one learns.
    """
    if in_force is None or in_force.action != "grow":
        return False
    return status.positions < 2 * in_force.positions


def plateau(doubling: Doubling | None, in_force: Decision | None) -> Iterator[Alarm]:
    """The run gains too little, and steering has no action left."""
    if doubling and in_force and in_force.action == "warn" and doubling.elo < in_force.wanted:
        yield Alarm(
            "plateau",
            f"the run has nearly stopped improving, with {doubling}: "
            "give it a larger network, as with steering.sizes, or end it",
        )


def repeated_games(recent: RecentPlay) -> Iterator[Alarm]:
    """Self-play has too little variety."""
    if recent.repeats >= _LEAST_REPEATS and recent.repeats > MOST_REPEATS * recent.games:
        yield Alarm(
            "repeated_games",
            f"{recent.repeats:,} of the last {recent.games:,} games repeat another move for move: "
            "raise the search's root noise or selfplay.random_plies, or give more openings",
        )


def lopsided(recent: RecentPlay) -> Iterator[Alarm]:
    """One colour wins more even games than chance explains."""
    low, high = wilson_interval(recent.black_wins, recent.decided, _Z)
    if low > FAIR_SHARES[1] or high < FAIR_SHARES[0]:
        yield Alarm(
            "lopsided",
            f"Black won {recent.black_wins / recent.decided:.0%} of the last {recent.decided:,} "
            f"decided even games (99.9% interval {max(low, 0):.0%} to {high:.0%}): "
            "check the openings and the model",
        )


def brief_time(seconds: float) -> str:
    """Such as "90 s" or "3 h"."""
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _names(workers: Sequence[WorkerContact]) -> str:
    names = ", ".join(worker.name for worker in workers[:_NAMED_WORKERS])
    more = len(workers) - _NAMED_WORKERS
    return f"{names} and {more:,} more" if more > 0 else names
