"""A run whose network is the user's module, from its first weights to `kifumill weights`."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from kifumill.cli import app
from kifumill.launch import child
from kifumill.launch.job import Job
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.onnx.feeding import input_batches
from kifumill_core.network.onnx.intake import OUTPUTS, admit_model
from kifumill_core.run.models import ensure_first_model, model_record
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.run.rollbacks import roll_back
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.errors import KifumillError
from tests.learning import needs_torch, run_with_games, tiny_config
from trainer.backends.module_models import state_dict_in
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.rank import Rank
from trainer.learner.running import run_learner

pytestmark = [needs_torch, pytest.mark.usefixtures("quick_learner")]
torch = pytest.importorskip("torch")
own_modules = pytest.importorskip("tests.own_modules")
MODULES = Path(own_modules.__file__)
SAMPLES = MODULES.parent / "data" / "formats"


@pytest.fixture
def run(tmp_path):
    return run_with_games(tmp_path / "run")


def config_of(name="Plain", arguments=(), file=MODULES, **learner):
    network = NetworkSettings(module=f"{file}:{name}", module_arguments=list(arguments))
    return msgspec.structs.replace(tiny_config(**learner), network=network)


def train(run, steps, *module, **settings):
    run_learner(run, config_of(*module, **settings), -1, threading.Event(), steps, pytest.fail)
    return read_learner_report(run)


def held(run, generation, name="policy.weight"):
    return state_dict_in(run.model(generation).read_bytes())[name]


def weights(*arguments):
    return CliRunner().invoke(app, ["weights", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
def test_weights_go_in_are_trained_and_come_back_with_the_models_answers(run, tmp_path):
    torch.manual_seed(1)
    first = own_modules.Awkward().state_dict()
    start, out = tmp_path / "start.pt", tmp_path / "out.pt"
    torch.save({"model": first}, start)
    settings = {"start_from": str(start), "fine_tuning_rate": 0.01, "fine_tuning_warmup_steps": 0}
    with pytest.raises(KifumillError, match="only a learner can make a model"):
        ensure_first_model(run, config_of("Awkward", **settings))
    assert train(run, 10, "Awkward", **settings).baseline == "start.pt"
    assert model_record(run, 0).source.name == "start.pt" and run.generations() == [0, 1, 2]
    np.testing.assert_array_equal(held(run, 0), first["policy.weight"])
    with pytest.raises(KifumillError, match="exists"):
        weights(run.path, start)
    assert "000002.onnx" in weights(run.path, out).stdout
    torch.manual_seed(0)  # network.seed, which decides the buffer that is in no state_dict
    (module := own_modules.Awkward().eval()).load_state_dict(torch.load(out, weights_only=True))
    assert not torch.equal(module.policy.weight, first["policy.weight"])
    model = admit_model(run.model(2).read_bytes())
    inputs = next(input_batches(model.spec, sample_leaves(5, seed=1).features))
    policy, value = module(*map(torch.from_numpy, inputs.values()))
    for ours, theirs in zip(
        (policy, value.sigmoid()), model.session.run(OUTPUTS, inputs), strict=True
    ):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-4)


@pytest.mark.slow
def test_the_module_may_move_but_not_become_another_network(run, tmp_path):
    train(run, 5)
    assert model_record(run, 0).origin == "random" and held(run, 0).any()
    moved = shutil.copy(MODULES, tmp_path / "moved.py")
    assert train(run, 1, file=moved).step == load_checkpoint(run).state().step == 6
    for arguments, cause in (([8], r"'board.weight' as .*\[8, "), ([4, "silu"], "other answers")):
        with pytest.raises(KifumillError, match=f"not the network.*{cause}.*go back to {moved}"):
            train(run, 1, "Plain", arguments)
    with pytest.raises(KifumillError, match=f"is the module {moved}:Plain: set network.module"):
        run_learner(run, tiny_config(backend="torch"), -1, threading.Event(), 1)


def test_a_run_of_our_own_network_takes_up_a_module_only_as_a_new_one(run, tmp_path):
    run_learner(run, tiny_config(backend="torch"), -1, threading.Event(), 2)
    with pytest.raises(KifumillError, match="network is not a module"):
        train(run, 1)
    shutil.rmtree(run.checkpoints)
    run_learner(run, config_of(), -1, threading.Event(), 2)
    assert load_checkpoint(run).progress.step == 2 and run.generations() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "optimiser_steps"), [(3, 6), (1, 1)])
def test_a_rollback_is_exact_with_or_without_its_checkpoint(run, kept, optimiser_steps):
    train(run, 15, keep_checkpoints=kept)
    roll_back(run, 1)
    assert train(run, 1, learning_rate=1e-30).step == 16
    assert load_checkpoint(run).state().step == optimiser_steps
    np.testing.assert_array_equal(held(run, 5), held(run, 1))
    assert not np.array_equal(held(run, 3), held(run, 1))


def test_with_its_checkpoint_damaged_the_learner_takes_its_models_weights(run):
    train(run, 5)
    run.checkpoint(5).write_bytes(b"")
    with pytest.raises(KifumillError, match="did not make model 1"):
        train(run, 1, "Plain", [4, "silu"])
    assert train(run, 1, learning_rate=1e-30).step == 6
    np.testing.assert_array_equal(held(run, 2), held(run, 1))


def test_the_collector_serves_no_model_until_the_learner_has_made_the_modules(run, monkeypatch):
    served = []
    monkeypatch.setattr(child, "stop_on_signals", lambda: stop)
    monkeypatch.setattr(child, "time", SimpleNamespace(sleep=lambda _: train(run, 1)))
    monkeypatch.setattr(
        "trainer.collector.server.run_collector", lambda *_: served.append(held(run, 0))
    )
    monkeypatch.setattr("kifumill.monitor.recorder.record_run", lambda *_: None)
    (stop := threading.Event()).set()
    child.collect(Job("collector", config_of(), str(run.path)), run)
    assert len(served) == 1


@pytest.mark.slow
def test_weights_refuses_a_model_that_no_module_made(run, tmp_path):
    ensure_first_model(run, tiny_config())
    with pytest.raises(KifumillError, match="was not made by a network"):
        weights(run.path, tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_the_learner_recovers_from_a_divergence(run, monkeypatch):
    train_spell, factors = Rank.train, [np.inf]

    def ruinous_at_first(rank, rates):
        factor = factors.pop() if factors else 1
        return train_spell(rank, [factor * rate for rate in rates])

    monkeypatch.setattr(Rank, "train", ruinous_at_first)
    report = train(run, 10)
    assert report.divergences == 1 and report.step > 0
    assert held(run, run.generations()[-1], "norm.num_batches_tracked") == report.step


def test_a_model_that_answers_otherwise_than_the_module_is_not_published(run):
    with pytest.raises(KifumillError, match="step 10 is saved, but its model is not published"):
        train(run, 10, "Faulty", ["late"])
    assert run.generations() == [0, 1] and load_checkpoint(run).progress.step == 10


def test_a_stored_checkpoint_and_model_of_a_module_still_open(run):
    shutil.copy(SAMPLES / "checkpoint-3.npz", run.checkpoint(2))
    stored = state_dict_in((SAMPLES / "module-model-1.onnx").read_bytes())
    np.testing.assert_equal(stored, load_checkpoint(run).averages)
    assert train(run, 2, "Plain", [1]).step == 4
