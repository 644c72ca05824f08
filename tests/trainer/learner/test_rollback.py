"""`kifumill rollback`, as the workers and the learner see it."""

import threading

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from kifumill.cli import app
from kifumill.ratings.anchors import _pin_only
from kifumill_core.network.initial import random_model
from kifumill_core.run.models import publish_model
from kifumill_core.run.rollbacks import left_behind, roll_back
from kifumill_core.system.errors import KifumillError
from tests.learning import TINY, needs_chainer, needs_torch, run_with_games, tiny_config
from tests.models import foreign_model
from tests.trainer.learner.test_beginning import difference, our_model, train
from trainer.learner.checkpoints import load_checkpoint, read_checkpoint
from trainer.learner.inbox import Inbox
from trainer.learner.rank import Rank
from trainer.learner.running import run_learner

pytestmark = [needs_chainer, pytest.mark.usefixtures("quick_learner")]
STILL = {"learning_rate": 1e-9, "batch_size": 256}
"""A step then moves only batch norm's running statistics, and those by little."""


@pytest.fixture
def run(tmp_path):
    return run_with_games(tmp_path / "run")


def newest(run):
    return (run.models / "latest.onnx").read_bytes()


def assert_goes_on_from(run, generation, and_not):
    wanted, left = (run.model(each).read_bytes() for each in (generation, and_not))
    assert 0 < difference(wanted, newest(run)) < 0.3 * difference(left, newest(run))


@pytest.mark.slow
def test_the_command_serves_the_model_and_retention_keeps_all_that_it_left(run):
    train(run, 15)
    _pin_only(run, [2])
    before = {path.read_bytes() for path in (*run.models.glob("0*x"), *run.checkpoints.iterdir())}
    result = CliRunner().invoke(app, ["rollback", str(run.path), "1"], catch_exceptions=False)
    assert "as model 4" in result.stdout and newest(run) == run.model(1).read_bytes()
    _pin_only(run, [])
    report = train(run, 11, match=pytest.fail, keep_models=1, keep_checkpoints=1)
    assert (report.step, run.generations()) == (26, [0, 1, 2, 3, 4, 7])
    assert before <= {path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_kept_checkpoint_goes_on_exactly_and_a_rollback_can_be_undone(run):
    train(run, 15)
    checkpoints = {each: read_checkpoint(run.checkpoint(5 * each)) for each in (1, 3)}
    for generation, earlier in checkpoints.items():
        roll_back(run, generation)
        train(run, 1, keep_checkpoints=1, learning_rate=1e-30)
        now = load_checkpoint(run)
        assert now.state().step == earlier.state().step + 1
        np.testing.assert_array_equal(now.weights["stem/W"], earlier.weights["stem/W"])


@pytest.mark.slow
def test_without_its_checkpoint_the_learner_takes_the_model_and_does_so_once(run):
    train(run, 15, keep_checkpoints=1, learning_rate=0.03)
    roll_back(run, 1)
    assert train(run, 1, match=pytest.fail, **STILL).baseline == "model 1"
    assert_goes_on_from(run, 1, and_not=3)
    train(run, 1, **STILL)
    assert load_checkpoint(run).state().step == 2


@pytest.mark.slow
def test_a_live_learner_drops_the_model_under_way_and_keeps_its_steps(run, monkeypatch):
    train(run, 10)
    stop, train_spell, spells = threading.Event(), Rank.train, []

    def interrupted(rank, rates):
        spells.append(rates)
        roll_back(run, 1) if len(spells) == 1 else stop.set()
        return train_spell(rank, rates)

    monkeypatch.setattr(Rank, "train", interrupted)
    monkeypatch.setattr("trainer.learner.loop.spell_steps", lambda *_: 1 if spells else 5)
    config = tiny_config(learning_rate=1e-30, samples_per_position=100, keep_checkpoints=2)
    run_learner(run, config, -1, stop, None, pytest.fail)
    assert run.generations() == [0, 1, 2, 3, 4]
    kept = [read_checkpoint(path) for path in sorted(left_behind(run, 3).iterdir())]
    assert [each.state().step for each in kept] == [5, 10, 15]
    np.testing.assert_array_equal(load_checkpoint(run).weights["stem/W"], kept[0].weights["stem/W"])


def test_the_winner_of_a_match_that_a_rollback_overtook_is_not_published(run):
    for seed in (1, 2):
        publish_model(run, random_model(TINY, seed), "user")
    train(run, 1, match=lambda *_: roll_back(run, 0) and 1.0)
    assert (run.generations(), newest(run)) == ([0, 1, 2], random_model(TINY, 1))


@pytest.mark.slow
def test_a_grown_network_grows_again_from_the_earlier_model_and_must_beat_it(run):
    network = msgspec.structs.replace(TINY, growth=[[7, 2, 16]])
    train(run, 10, network, lambda *_: 1.0, keep_checkpoints=1, learning_rate=0.03)
    restored = roll_back(run, 1)
    train(run, 1, network, lambda *_: 0.0, **STILL)
    assert run.generations()[-1] == restored
    train(run, 1, network, lambda *_: 1.0, **STILL)
    assert load_checkpoint(run).progress.network.channels == 16
    assert_goes_on_from(run, 1, and_not=2)


@pytest.mark.slow
def test_an_inbox_does_not_serve_its_model_again_and_a_users_model_is_fine_tuned(run):
    train(run, 5)
    inbox = Inbox(run, 0)
    inbox.poll()
    for name, model in (("good.onnx", our_model()), ("bad.onnx", random_model(TINY, 9))):
        (run.inbox / name).write_bytes(model)
        inbox.poll(), inbox.poll()
    roll_back(run, 2)
    inbox = Inbox(run, 0)
    inbox.poll(), inbox.poll()
    assert newest(run) == our_model()
    for _ in range(2):
        assert train(run, 1, match=pytest.fail, batch_size=256).learning_rate < 1e-6
    assert_goes_on_from(run, 2, and_not=1)


def test_our_learner_must_beat_another_programs_network(run):
    train(run, 1)
    publish_model(run, foreign_model().SerializeToString(), "user")
    restored, matches = roll_back(run, 2), []
    assert train(run, 1, match=lambda *models: matches.append(models) or 0.0).step == 2
    assert (run.generations()[-1], len(matches)) == (restored, 1)


@pytest.mark.slow
@needs_torch
def test_a_learner_of_another_programs_network_goes_back_too(run, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(foreign_model().SerializeToString())
    brisk = {"fine_tuning_rate": 0.008, "fine_tuning_warmup_steps": 1, "keep_checkpoints": 1}
    train(run, 15, start_from=str(path), **brisk)
    roll_back(run, 1)
    train(run, 1, match=pytest.fail, **STILL)
    assert_goes_on_from(run, 1, and_not=3)


def test_a_model_that_is_not_kept_is_refused_and_nothing_changes(run):
    with pytest.raises(KifumillError, match="no model 0: it has none yet"):
        roll_back(run, 0)
    publish_model(run, b"a", "learner")
    before = set(run.models.iterdir())
    with pytest.raises(KifumillError, match=r"no model 7: .* such as 0"):
        roll_back(run, 7)
    assert set(run.models.iterdir()) == before
