"""What `status` says of processes that are dying, hung or on another clock, and of lost batches."""

import os
import shutil
import threading
import time
from pathlib import Path

import msgspec
import pytest

from kifumill.monitor import overview
from kifumill.monitor.overview import read_overview
from kifumill_core.config.loading import load_config
from kifumill_core.run.reports.collector import CollectorReport, write_collector_report
from kifumill_core.run.reports.learner import LearnerReport
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.store.shards import shard_path
from kifumill_core.system.files import try_lock, write_atomic
from tests.games import random_game
from tests.kifumill.monitor.test_status import status
from tests.watching import contact, store

SAMPLE = Path(__file__).parents[2] / "data/formats/launcher-report-1.json"


def kinds(run):
    return [alarm.kind for alarm in read_overview(run).warnings]


def collector_says(run, ago=0.0, **fields):
    fields = {"serving": True, "address": "tcp://127.0.0.1:5555"} | fields
    write_collector_report(run, CollectorReport(time=time.time() - ago, **fields))


def learner_says(run, ago=0.0):
    report = LearnerReport(updated=time.time() - ago, state="training")
    write_atomic(run.status / "learner.json", msgspec.json.encode(report), durable=False)


def test_a_dead_learner_shows_until_a_step_is_saved(run):
    learner_says(run)
    shutil.copy(SAMPLE, run.status / "launcher.json")
    assert kinds(run) == ["learning_stopped"]
    assert "failing, step 0" in (text := status(run)) and "Segmentation fault" in text
    run.checkpoint(10).touch()
    assert kinds(run) == []


def test_a_suspended_learner_is_not_taken_for_one_that_was_stopped(run):
    collector_says(run)
    learner_says(run, ago=600)
    assert (read_overview(run).learner.state, kinds(run)) == ("stopped", [])
    with try_lock(run.path / "learner.lock"):
        assert "learning has stopped: no word for 10 min from the learner" in status(run)


def test_a_collector_that_cannot_report_is_still_running(run, monkeypatch):
    monkeypatch.setattr(overview, "PATIENCE_SECONDS", 0.0)
    collector_says(run, ago=600)
    assert "not running" in status(run)
    with try_lock(run.path / "collector.lock"):
        assert "running, but it does not report" in status(run)


@pytest.mark.parametrize("lag", [3600, -3600])
def test_a_trainer_on_another_clock_is_seen_at_work(run, monkeypatch, lag):
    monkeypatch.setattr(overview, "PATIENCE_SECONDS", 60.0)
    done = threading.Event()

    def report():
        learner_says(run, lag)
        collector_says(run, lag, workers=[contact("node1/0", ago=lag)])

    def keep_reporting():
        while not done.wait(0.05):
            report()

    report()
    thread = threading.Thread(target=keep_reporting)
    with try_lock(run.path / "collector.lock"), try_lock(run.path / "learner.lock"):
        thread.start()
        try:
            seen = read_overview(run)
        finally:
            done.set()
            thread.join()
    assert (seen.collector, seen.learner.state, len(seen.playing)) == ("serving", "training", 1)
    assert seen.warnings == []


def test_batches_that_are_not_in_the_run_show_even_after_it_has_stopped(run):
    counts = {"rejected_batches": 2, "missing_batches": 3}
    collector_says(run, **counts, refused_connections=5)
    assert kinds(run)[2:] == ["refused_connections"]
    collector_says(run, **counts, serving=False)
    assert kinds(run) == ["missing_batches", "rejected_batches"]
    assert "not running, 2 batches rejected, 3 batches missing" in status(run)


def test_games_that_were_cut_from_a_shard_show(run):
    store(run, [random_game(seed, 6) for seed in range(4)], batch=2)
    os.truncate(shard_path(run, 0), 0)
    assert "4 games are gone" in status(run)


def test_status_shows_the_settings_and_their_last_change(run):
    remember_settings(run, load_config(None, ["search.algorithm=puct"]), "run", games=0)
    remember_settings(run, load_config(None, ["worker.threads=3"]), "run", games=0)
    text = status(run)
    assert "gumbel, 32 simulations; network 2x32, learning rate 0.008; worker.threads=3" in text
    assert 'search.algorithm from "puct" to "gumbel", worker.threads from 0 to 3' in text
    assert '"worker.threads":3' in status(run, "--json")
