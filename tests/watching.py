"""Runs in the states that status, the recorder and the report must show."""

import os
import time
from dataclasses import replace

import numpy as np

from kifumill_core.records.game import unsearched_game
from kifumill_core.run.decisions import Decision, add_decision
from kifumill_core.run.learner_history import PublishedModel, append_learner_history
from kifumill_core.run.models import Course
from kifumill_core.run.ratings import Doubling, History, Rating, write_history
from kifumill_core.run.reports.collector import (
    CollectorReport,
    WorkerContact,
    write_collector_report,
)
from kifumill_core.run.reports.learner import Losses
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.store.writer import GameWriter

HOSTILE = '</script><img src=x onerror="alert(1)">$\\frac{$ \x1b[2J[/bold]&amp;'


def contact(name, ago=0.0, **fields):
    playing = {"state": "playing", "generation": 0, "positions_per_second": 100.0}
    report = WorkerReport(**playing | {"bottleneck": "device"} | fields)
    return WorkerContact(name, time.time() - ago, report=report)


def serve(run, *workers):
    report = CollectorReport(
        time=time.time(), serving=True, address="tcp://127.0.0.1:5555", workers=list(workers)
    )
    write_collector_report(run, report)


def publish(run, generation, ago=0.0, positions=0):
    when = time.time() - ago
    run.model(generation).touch()
    os.utime(run.model(generation), (when, when))
    losses = Losses(3.5 - 0.25 * generation, 0.625)
    entry = PublishedModel(
        time=when,
        generation=generation,
        step=100 * generation,
        samples=0,
        positions=positions,
        learning_rate=0.002,
        training=losses,
        held_out=losses,
        first_held_out=None,
    )
    append_learner_history(run, entry)


def doubling(elo, generation=1, positions=1000, step=100, margin=35):
    return Doubling(
        generation=generation,
        positions=positions,
        step=step,
        earlier=0,
        earlier_positions=positions // 2,
        elo=elo,
        low=elo - margin,
        high=elo + margin,
        games=400,
    )


def decide(run, action, positions=1000, lineage=""):
    """The models of `publish` have no record, and so an empty lineage."""
    decision = Decision(
        time=1.0,
        action=action,
        cause=doubling(20),
        wanted=50,
        generation=1,
        step=100,
        positions=positions,
        lineage=lineage,
        blocks=3,
        channels=48,
        course=Course(rate_share=0.4),
    )
    add_decision(run, decision)


def rate(run, *elos, gain=None):
    ratings = [Rating(n, 1.0 + n, elo, elo - 50, elo + 50, 40) for n, elo in enumerate(elos)]
    gains = () if gain is None else (doubling(gain),)
    (run.path / "history").mkdir(exist_ok=True)
    write_history(run, History(ratings=tuple(ratings), doublings=gains))


def sketch(number, winner="black", start=START_SFEN, model=0):
    """A game that differs by `number`. Its moves are not legal."""
    game = unsearched_game(f"{number:032x}", start, [number])
    return replace(game, winner=winner, has_result=True, models=np.array([model], np.int32))


def store(run, games, batch=10, writer=None):
    writer = writer or GameWriter(run)
    for start in range(0, len(games), batch):
        writer.append(games[start : start + batch])
