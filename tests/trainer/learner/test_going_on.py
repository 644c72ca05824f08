"""A run goes on as it was: fine-tuning, lost checkpoints, and settings that come too late."""

import os
import shutil
from pathlib import Path

import msgspec
import pytest

from kifumill.api.own_settings import config_for
from kifumill.machine.install import require_learner
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import Descent, model_record
from kifumill_core.run.settings_history import read_settings_history
from kifumill_core.system.errors import KifumillError
from tests.learning import ATTENTION, TINY, needs_chainer, run_with_games, tiny_config
from tests.trainer.learner.test_beginning import difference, our_model, train
from trainer.learner.checkpoints import LearnerProgress, load_checkpoint, save_checkpoint
from trainer.learner.pacing import rate_at

pytestmark = [needs_chainer, pytest.mark.usefixtures("quick_learner")]
WIDER = NetworkSettings(blocks=1, channels=12)


@pytest.fixture
def run(tmp_path):
    return run_with_games(tmp_path / "run")


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.onnx").write_bytes(our_model(WIDER))
    return str(path)


def assert_refused_unrecorded(run, message, network=TINY, **learner):
    """By the commands' early check, and by the learner itself."""
    history, step = read_settings_history(run), run.saved_step()
    with pytest.raises(KifumillError, match=message):
        require_learner(
            msgspec.structs.replace(tiny_config(**learner), network=network), run.path, -1
        )
    with pytest.raises(KifumillError, match=message):
        train(run, 1, network, **learner)
    assert (read_settings_history(run), run.saved_step()) == (history, step)


def as_the_last_release_saved_it(run):
    checkpoint = load_checkpoint(run)
    older = msgspec.structs.replace(
        checkpoint.progress, descent=None, baseline="", from_model=False
    )
    save_checkpoint(run, checkpoint._replace(progress=older, baseline={}), 3)


@pytest.mark.parametrize("name", ["cpu", "gpu", "cluster"])
def test_fine_tuning_is_gentle_under_every_shipped_config(name):
    settings = load_config(Path(__file__).parents[3] / f"configs/{name}.toml").learner
    progress = LearnerProgress(
        lineage="", network=TINY, descent=Descent(fine_tuning=True), from_model=True
    )
    rates = [rate_at(settings, progress, step) for step in (149, 999, 10_000)]
    assert rates == pytest.approx([0.000015, 0.0001, 0.0001])


def test_fine_tuning_stays_gentle_and_is_compared_with_its_model_across_a_resume(run, mine):
    everything = {"validation_samples": 1000}
    first = train(run, 3, start_from=mine, **everything)
    Path(mine).unlink()
    run.model(0).unlink()
    resumed = train(run, 3, **everything)
    assert resumed.learning_rate == pytest.approx(6e-7) and resumed.baseline == "mine.onnx"
    assert resumed.first_held_out.policy == pytest.approx(first.first_held_out.policy, abs=1e-4)
    assert resumed.first_held_out.policy == pytest.approx(resumed.held_out.policy, abs=0.01)
    assert "soft/W" not in load_checkpoint(run).weights and not resumed.held_out.others


def test_a_stored_run_keeps_its_rate_and_gains_its_baseline(run, mine):
    first = train(run, 3, start_from=mine, validation_samples=1000)
    as_the_last_release_saved_it(run)
    assert_refused_unrecorded(run, r"network\.channels = 12", NetworkSettings(), start_from=mine)
    resumed = train(run, 1, start_from=mine, validation_samples=1000)
    assert resumed.learning_rate == pytest.approx(0.008, rel=0.01)
    assert resumed.first_held_out.policy == pytest.approx(first.first_held_out.policy, abs=1e-3)


@pytest.mark.parametrize("began_with_a_model", [False, True])
def test_a_second_start_from_is_refused_even_under_the_same_name(run, mine, began_with_a_model):
    train(run, 1, start_from=mine * began_with_a_model)
    (other := run.path / "mine.onnx").write_bytes(random_model(WIDER, 3))
    assert_refused_unrecorded(run, "cannot start from .*another --dir", start_from=str(other))


@pytest.mark.slow
def test_the_same_start_from_goes_on_when_moved_or_overwritten_and_can_grow(run, mine, caplog):
    train(run, 1, start_from=mine)
    train(run, 1, start_from=str(shutil.copy(mine, run.path / "copy.onnx")))
    Path(mine).write_bytes(random_model(TINY, 1))
    growing = msgspec.structs.replace(TINY, growth=[[1, 2, 8]])
    train(run, 1, growing, start_from=mine)
    assert "has changed since the learner started from it" in caplog.text
    assert train(run, 1, growing, start_from=mine).step == 4
    network = load_checkpoint(run).progress.network
    assert (network.blocks, network.channels) == (2, 12)


def test_another_size_is_refused_after_start_from_but_the_models_own_is_not(run, mine):
    train(run, 1, start_from=mine)
    larger = NetworkSettings(blocks=3, channels=12)
    assert_refused_unrecorded(run, r"has network\.blocks = 1: set", larger, start_from=mine)
    assert train(run, 1, WIDER).step == 2


@pytest.mark.parametrize("blocks", [("residual", "attention"), ("attention", "residual")])
def test_another_block_is_refused(run, blocks):
    first, other = (msgspec.structs.replace(TINY, block=block) for block in blocks)
    train(run, 1, first)
    assert_refused_unrecorded(run, rf'has network\.block = "{first.block}": set', other)
    assert train(run, 1, first).step == 2


@pytest.mark.slow
def test_an_attention_model_is_fine_tuned_as_our_own_network(run, tmp_path):
    (path := tmp_path / "attention.onnx").write_bytes(our_model(ATTENTION))
    train(run, 1, start_from=str(path))
    assert train(run, 1).step == 2
    checkpoint = load_checkpoint(run)
    assert (checkpoint.progress.network, checkpoint.graph) == (ATTENTION, b"")
    assert difference(path.read_bytes(), run.model(2).read_bytes()) < 0.01


def test_fine_tuning_that_began_before_there_were_two_blocks_goes_on(run, mine):
    train(run, 1, start_from=mine)
    checkpoint = load_checkpoint(run)
    del checkpoint.progress.descent.overruled["block"]
    save_checkpoint(run, checkpoint, 3)
    assert train(run, 1, start_from=mine).step == 2


def test_a_first_model_that_comes_too_late_is_refused(run, mine):
    train(run, 1)
    with pytest.raises(KifumillError, match=r"cannot be its first: .*inbox"):
        config_for("run", run.path, None, [f"network.first_model={mine}"])


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["damaged", "missing"])
@pytest.mark.parametrize("began_with_a_model", [False, True])
def test_without_checkpoints_the_learner_goes_on_from_its_newest_model(
    run, mine, fate, began_with_a_model
):
    settings = {"start_from": mine * began_with_a_model, "fine_tuning_warmup_steps": 1}
    train(run, 6, **settings, fine_tuning_rate=0.008)
    for path in run.checkpoints.iterdir():
        os.truncate(path, 100) if fate == "damaged" else path.unlink()
    report = train(run, 1, match=pytest.fail, start_from=settings["start_from"], batch_size=256)
    assert [entry.step for entry in read_learner_history(run)] == [5, 6, 7]
    first, newest, after = (run.model(each).read_bytes() for each in (0, 2, 3))
    assert difference(newest, after) < 0.2 * difference(first, after)
    assert report.baseline == "model 2"
    assert model_record(run, 3).descent.fine_tuning == began_with_a_model


def test_damaged_checkpoints_with_no_model_of_theirs_are_not_a_new_start(run, mine):
    network = msgspec.structs.replace(TINY, first_model=mine)
    train(run, 1, network)
    os.truncate(run.checkpoint(1), 100)
    for _ in range(2):
        with pytest.raises(KifumillError, match="restore one, or to begin anew move away"):
            train(run, 1, network)


def test_moving_the_checkpoints_away_allows_another_start_from(run, mine):
    train(run, 2)
    shutil.rmtree(run.checkpoints)
    assert train(run, 1, start_from=mine).baseline == "mine.onnx"
