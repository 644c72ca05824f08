"""Runs in the states that status, the recorder and the report must show."""

import os
import time
from dataclasses import replace

import numpy as np

from kifumill_core.records.game import unsearched_game
from kifumill_core.run.learner_history import PublishedModel, append_learner_history
from kifumill_core.run.ratings import History, Rating, write_history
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


def rate(run, *elos):
    ratings = [Rating(n, 1.0 + n, elo, elo - 50, elo + 50, 40) for n, elo in enumerate(elos)]
    (run.path / "history").mkdir(exist_ok=True)
    write_history(run, History(1, ratings=tuple(ratings)))


def sketch(number, winner="black", start=START_SFEN, model=0):
    """A game that differs by `number`. Its moves are not legal."""
    game = unsearched_game(f"{number:032x}", start, [number])
    return replace(game, winner=winner, has_result=True, models=np.array([model], np.int32))


def store(run, games, batch=10, writer=None):
    writer = writer or GameWriter(run)
    for start in range(0, len(games), batch):
        writer.append(games[start : start + batch])
