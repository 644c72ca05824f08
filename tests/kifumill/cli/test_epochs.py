"""`train --epochs` and `--fit-scale`."""

import math
import os
import shutil
import signal
import time

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.formats.scores import to_values
from kifumill_core.formats.teacher.positions import HCPE_FORMAT
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import Descent
from kifumill_core.run.rollbacks import roll_back
from kifumill_core.run.training_files import Data, Schedule, read_job
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.kifumill.cli.test_learn import invoke
from tests.learning import needs_chainer, run_with_games, teacher_file
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.feeds.archive import ArchiveFeed
from trainer.learner.feeds.files import FileFeed
from trainer.learner.pacing import rate_at
from trainer.learner.publisher import Publisher
from trainer.learner.rank import Rank
from trainer.learner.validation import DivergenceError, Validator

pytestmark = [needs_chainer, pytest.mark.slow, pytest.mark.usefixtures("few_health_samples")]

SETTINGS = [
    *("network.blocks=1", "network.channels=8", "monitor.tensorboard=false"),
    "learner.validation_samples=16",
    *("learner.batch_size=16", "learner.warmup_steps=2", "learner.learning_rate=0.004"),
    *("learner.held_out=0", "learner.publish_steps=5", "learner.halving_steps=1000000000"),
]


def curve(steps, first=0, peak=0.004):
    """Of a job of so many steps, with a warm-up of two from its step `first`."""
    return [
        peak * min(1, (step - first + 1) / 2) * min(1, (1 - step / steps) / 0.3)
        for step in range(first, steps)
    ]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Gives the rates of a `train` in `run`. An epoch of a.hcpe or b.hcpe has five steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.learner.saver.try_model", lambda *_, **__: None)
    monkeypatch.setattr("trainer.learner.running.check_locks", lambda _: None)
    monkeypatch.setattr("kifumill.launch.learner.compile_ahead", lambda *_, **__: None)
    for seed, name in enumerate(["a.hcpe", "b.hcpe"]):
        teacher_file(tmp_path / name, [random_game(2 * seed + n, 40) for n in range(2)])
    rates, train_spell = [], Rank.train
    monkeypatch.setattr(Rank, "train", lambda r, own: rates.extend(own) or train_spell(r, own))

    def train(words=""):
        rates.clear()
        train.printed = invoke("train", "--dir", "run", *words.split(), settings=SETTINGS)
        return pytest.approx(list(rates))

    return train


def published_steps():
    return [entry.step for entry in read_learner_history(RunFolder.open("run"))]


def fail(*_, **__):
    raise KifumillError("killed")


def test_a_job_keeps_to_its_curve_through_a_stop_a_kill_and_a_rollback(train, monkeypatch):
    whole, train_spell = curve(20), Rank.train

    def stopped_spell(rank, rates):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)
        return train_spell(rank, rates)

    with monkeypatch.context() as patch:
        patch.setattr(Rank, "train", stopped_spell)
        assert train("--data a.hcpe --epochs 4") == whole[:1]
    assert "stopped before the epochs were done" in train.printed
    assert train("--steps 15") == whole[1:16]
    RunFolder.open("run").checkpoint(16).unlink()  # as after a kill, which leaves that of step 15
    assert train("--data a.hcpe --epochs 4 --steps 2") == whole[15:17]
    roll_back(RunFolder.open("run"), 1 + published_steps().index(15))
    assert train() == whole[17:] and published_steps()[-1] == 20


def test_a_finished_job_trains_no_more_until_it_has_more_epochs_or_other_data(train):
    assert train("--data a.hcpe --epochs 1") == curve(5)
    shutil.move("a.hcpe", "moved.hcpe")
    assert train("--data moved.hcpe --epochs 1") == [] and train() == []
    assert "epoch 1.00 of 1: done" in train.printed and published_steps() == [5]
    assert train("--epochs 2") == curve(10, first=5)
    assert train("--data moved.hcpe --data b.hcpe --epochs 0.5") == curve(5)
    assert train("--data b.hcpe --data moved.hcpe") == []
    assert train("--steps 2") == [0.004] * 2


def test_a_job_that_dies_before_its_last_model_publishes_it_at_the_next_start(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KifumillError, match="killed"):
        patch.setattr(Publisher, "offer", fail)
        train("--data a.hcpe --epochs 1")
    assert train() == [] and published_steps() == [5]


def test_diverged_steps_are_taken_again_but_not_for_ever(train, monkeypatch):
    failures = [True]

    def check_health(*_):
        if failures and failures.pop():
            raise DivergenceError("a test says so")

    monkeypatch.setattr(Validator, "check_health", check_health)
    assert train("--data a.hcpe --epochs 1") == curve(5) + curve(5, peak=0.001)
    failures += [True] * 20
    with pytest.raises(KifumillError, match="diverged"):
        train("--epochs 1.2")
    assert published_steps() == [5]


def test_fine_tuning_anneals_from_its_own_rate():
    settings = LearnerSettings(batch_size=16, fine_tuning_warmup_steps=2)
    progress = LearnerProgress(
        lineage="", network=NetworkSettings(), descent=Descent(fine_tuning=True), from_model=True
    )
    schedule = Schedule(2, Data(), epoch_samples=80, first_sample=0, first_step=0, warm_step=0)
    rates = [rate_at(settings, progress, step, schedule) for step in range(10)]
    assert rates == pytest.approx(curve(10, peak=settings.fine_tuning_rate))


def test_an_epoch_of_games_is_their_training_samples(train, tmp_path, monkeypatch):
    run, feeds, draw = run_with_games(tmp_path / "run"), [], ArchiveFeed.draw
    monkeypatch.setattr(ArchiveFeed, "draw", lambda *given: feeds.append(given[0]) or draw(*given))
    settings = [*SETTINGS, "learner.held_out=0.4"]
    invoke("train", "--dir", "run", "--epochs", 0.25, settings=settings)
    samples = len(feeds[0].training)
    assert read_job(run)[1].epoch_samples == samples and len(feeds[0].held_out) > 0
    assert published_steps()[-1] == math.ceil(round(samples / 4) / 16)
    assert train() == []


def test_each_files_scale_is_fitted_again_at_a_resume(train, tmp_path, monkeypatch):
    rng, scales = np.random.default_rng(0), []
    records = HCPE_FORMAT.whole_records((tmp_path / "a.hcpe").read_bytes())[:1].repeat(8000)
    records["score"] = rng.integers(-900, 900, len(records))
    records["result"] = np.where(rng.random(len(records)) < to_values(records["score"], 300), 1, 2)
    records.tofile("steep.hcpe")
    feeds, draw = [], FileFeed.draw
    monkeypatch.setattr(FileFeed, "draw", lambda *given: feeds.append(given[0]) or draw(*given))
    logged = []
    monkeypatch.setattr("trainer.learner.feeds.scales._announce", lambda *one: logged.append(one))

    for words in ("--data steep.hcpe --data b.hcpe --fit-scale", "", "--no-fit-scale"):
        train(f"{words} --steps 1")
        values = feeds[-1]._files[0].read(np.arange(1)).search_values
        scales.append(np.median(records["score"][:64] / np.log(values / (1 - values))))
    assert scales == pytest.approx([logged[0][1], logged[0][1], 756.09], rel=1e-3)
    assert logged[:2] == logged[2:] and logged[0][1] == pytest.approx(300, rel=0.08)
    assert logged[1] == (str(tmp_path / "b.hcpe"), None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data a.hcpe", "give --epochs or --steps"),
        ("--data a.hcpe --epochs 0", "give a number above 0"),
        ("--data a.hcpe --epochs nan", "give a number above 0"),
        ("--data a.hcpe --epochs 1 --fit-scale --score-scale 600", "leave one out"),
        ("--epochs 1 --fit-scale", "--fit-scale is for the files of --data"),
    ],
)
def test_a_mistake_is_refused_before_a_run_is_made(train, tmp_path, words, message):
    with pytest.raises(KifumillError, match=message):
        train(words)
    assert not (tmp_path / "run").exists()
