"""`train` and `run` as commands: what a second start takes over, and the status of a stop."""

import os
import signal
import threading

import pytest
from typer.testing import CliRunner

from kifumill.cli import app
from kifumill.launch import launcher, ranks
from kifumill.launch.job import Job
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.learner import read_learner_report
from tests.books import SFENS, write_book
from tests.games import random_game
from tests.learning import needs_chainer, teacher_file
from trainer.learner.loop import Learner

pytestmark = pytest.mark.usefixtures("few_health_samples")
TINY = """
    --set network.blocks=1 --set network.channels=8 --set learner.batch_size=8
    --set learner.validation_samples=8 --set monitor.tensorboard=false
"""


@pytest.fixture
def kifumill(tmp_path, monkeypatch):
    """Runs a command in this process, in the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.learner.saver.try_model", lambda *_, **__: None)
    teacher_file(tmp_path / "a.hcpe", [random_game(seed, 50) for seed in range(3)])
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.slow
@needs_chainer
def test_train_goes_on_with_its_files_and_settings_but_not_its_gpus(kifumill, tmp_path):
    often = "--set learner.publish_steps=1 --set learner.keep_checkpoints=50"
    kifumill(f"train --dir run --steps 4 --data a.hcpe --gpu -1 {TINY} {often}")
    os.chdir("run")
    assert kifumill("train --dir . --steps 1").exit_code == 0
    run = RunFolder.open(".")
    assert len(list(run.checkpoints.iterdir())) == len(read_learner_history(run)) == 5
    assert read_learner_report(run).samples == 40
    assert load_config(run.config).learner.gpus == []


@pytest.mark.slow
@needs_chainer
def test_the_summary_compares_with_the_model_that_the_run_started_from(kifumill, tmp_path):
    (tmp_path / "strong.onnx").write_bytes(random_model(NetworkSettings(blocks=1, channels=8), 5))
    start = "--set learner.start_from=strong.onnx --set learner.held_out=0.5"
    kifumill(f"train --dir run --steps 1 --data a.hcpe {TINY} {start}")
    (tmp_path / "strong.onnx").unlink()
    summary = kifumill("train --dir run --steps 1").stdout
    assert "(started from strong.onnx: policy" in summary and "untrained" not in summary


@needs_chainer
def test_a_stopped_train_exits_130_and_does_not_offer_random_weights(kifumill, monkeypatch):
    learn = Learner.learn

    def learn_once_stopped(self, steps):
        os.kill(os.getpid(), signal.SIGTERM)
        assert self._stop.wait(60)
        learn(self, steps)

    monkeypatch.setattr(Learner, "learn", learn_once_stopped)
    result = kifumill(f"train --dir run --steps 4 --data a.hcpe {TINY}")
    assert result.exit_code == 130
    assert "newest model" not in result.stdout and "no trained model" in result.stdout


@pytest.mark.parametrize(
    ("status", "steps", "is_cut_short"), [(0, 5, False), (130, 5, True), (0, None, False)]
)
def test_a_stop_that_reaches_one_rank_ends_the_team(
    tmp_path, monkeypatch, status, steps, is_cut_short
):
    monkeypatch.setattr(ranks, "run_ranks", lambda *_: ranks.Ending(status))
    job = Job("learner", load_config(), str(RunFolder.create(tmp_path).path), steps=steps)
    assert ranks.keep_ranks_going(job, threading.Event()) == is_cut_short


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("run", 0),
        ("run --duration 1h", 130),
        ("trainer --duration 1h", 130),
        ("run --set selfplay.openings=b.sfen --set selfplay.opening_order=once", 130),
        ("trainer --set selfplay.openings=b.sfen --set selfplay.opening_order=once", 0),
    ],
)
def test_a_run_that_is_stopped_short_of_its_goal_exits_130(
    kifumill, tmp_path, monkeypatch, words, status
):
    def no_children(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        return []

    write_book(tmp_path / "b.sfen", SFENS[:2])
    monkeypatch.setattr(launcher, "_plan_children", no_children)
    monkeypatch.setattr(launcher, "log_to_file", lambda *_: None)
    assert kifumill(f"{words} --dir run --set learner.enabled=false").exit_code == status
