"""Saving and finding the learner's state."""

import shutil
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_weights
from kifumill_core.network.weights import without_training_heads
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.learner import Losses, read_learner_report
from kifumill_core.system.errors import KifumillError
from tests.learning import needs_chainer, needs_torch, run_with_games, tiny_config
from trainer.learner.checkpoints import (
    Checkpoint,
    LearnerProgress,
    load_checkpoint,
    save_checkpoint,
)
from trainer.learner.running import run_learner

SAMPLES = Path(__file__).parents[2] / "data/formats"


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path)


def save(run, step, keep=3, **progress):
    progress = LearnerProgress(lineage="a", network=NetworkSettings(), step=step, **progress)
    arrays = np.random.default_rng(step).random((3, 40), np.float32)
    checkpoint = Checkpoint(progress, *({"stem/W": array} for array in arrays))
    save_checkpoint(run, checkpoint, keep)
    return checkpoint


def assert_same(found, expected):
    assert found.progress == expected.progress
    np.testing.assert_equal(found[1:], expected[1:])


def test_the_newest_comes_back_and_old_ones_are_deleted(run):
    assert load_checkpoint(run) is None
    saved = [save(run, step, keep=2, training=Losses(3.5, 0.7)) for step in (9, 10, 200)]
    assert_same(load_checkpoint(run), saved[-1])
    assert sorted(int(path.stem) for path in run.checkpoints.iterdir()) == [10, 200]


@pytest.mark.slow
def test_damage_anywhere_is_harmless_or_gives_way_to_the_checkpoint_before(run):
    older, newer = save(run, 1), save(run, 2)
    path = run.checkpoints / "000000000002.npz"
    whole = path.read_bytes()
    directory = whole.index(b"PK\x01\x02")
    places = [*range(0, directory, 13), *range(directory, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in places]
    for damaged in (b"", whole[: len(whole) // 2], *flipped):
        path.write_bytes(damaged)
        found = load_checkpoint(run)
        assert_same(found, newer if path.exists() else older)
    assert path.with_suffix(".damaged").exists()


@pytest.mark.parametrize("failure", [MemoryError, RuntimeError, ValueError])
def test_a_failure_to_load_sound_checkpoints_renames_none(run, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    for step in (1, 2, 3):
        save(run, step)
    monkeypatch.setattr(np, "load", fail)
    with pytest.raises(KifumillError, match=r"003\.npz.*start again"):
        load_checkpoint(run)
    assert [path.suffix for path in run.checkpoints.iterdir()] == [".npz"] * 3


def test_a_checkpoint_with_an_unknown_network_is_no_damage(run):
    class Later(NetworkSettings, frozen=True):
        attention: bool = True

    save_checkpoint(
        run, Checkpoint(LearnerProgress(lineage="a", network=Later(), step=1), {}, {}, {}), 1
    )
    with pytest.raises(KifumillError, match=r"is whole.*upgrade kifumill"):
        load_checkpoint(run)
    assert run.saved_step() == 1


def test_a_stored_checkpoint_with_a_baseline_still_loads(run):
    shutil.copy(SAMPLES / "checkpoint-2-baseline.npz", run.checkpoint(2))
    checkpoint = load_checkpoint(run)
    progress = checkpoint.progress
    assert checkpoint.baseline.keys() == checkpoint.weights.keys() and progress.from_model
    assert (progress.descent.name, progress.descent.fine_tuning) == ("mine.onnx", True)
    assert (progress.baseline, len(progress.rollbacks)) == ("model 0", 1)
    assert [split.share for split in progress.feed.files.values()] == [0.25]


def test_a_pickle_is_never_loaded(run):
    np.savez(run.checkpoints / "5.npz", progress=np.array([{}], object))
    assert load_checkpoint(run) is None


def test_a_newer_format_is_refused_and_left_alone(run):
    save(run, 1, format=4)
    with pytest.raises(KifumillError, match="upgrade kifumill"):
        load_checkpoint(run)
    assert (run.checkpoints / "000000000001.npz").exists()


@needs_torch
def test_a_stored_checkpoint_with_a_graph_of_its_own_goes_on(run):
    shutil.copy(SAMPLES / "checkpoint-2.npz", run.checkpoints / "000000000003.npz")
    checkpoint = load_checkpoint(run)
    assert checkpoint.graph and checkpoint.progress.started_from == "theirs.onnx"
    run_learner(run_with_games(run.path), tiny_config(backend="torch"), -1, threading.Event(), 2)
    assert read_learner_report(run).step == 5


@needs_chainer
def test_a_stored_checkpoint_of_the_first_release_goes_on(run):
    shutil.copy(SAMPLES / "checkpoint-1.npz", run.checkpoints / "000000000005.npz")
    config = msgspec.structs.replace(tiny_config(), network=load_checkpoint(run).progress.network)
    run_learner(run_with_games(run.path), config, -1, threading.Event(), 2)
    assert (load_checkpoint(run).progress.step, load_checkpoint(run).progress.format) == (7, 3)


@needs_chainer
def test_a_released_network_keeps_its_flat_value_head_as_it_goes_on_and_grows(run):
    shutil.copy(SAMPLES / "checkpoint-1.npz", run.checkpoints / "000000000005.npz")
    old, replace = load_checkpoint(run).progress.network, msgspec.structs.replace
    asked = replace(old, value_head="pooled", growth=[[6, old.blocks + 1, 24]])
    config = replace(tiny_config(), network=asked)
    run_learner(run_with_games(run.path), config, -1, threading.Event(), 2)
    grown = load_checkpoint(run)
    assert (grown.progress.network.channels, grown.progress.network.value_head) == (24, "flat")
    assert grown.weights["hidden/W"].shape == (3 * 81, 32)


def test_the_stored_samples_still_load(run):
    shutil.copy(SAMPLES / "checkpoint-1.npz", run.checkpoints / "000000000005.npz")
    shutil.copy(SAMPLES / "learner-report-1.json", run.status / "learner.json")
    (run.path / "history").mkdir()
    shutil.copy(SAMPLES / "learner-history-1.jsonl", run.path / "history/learner.jsonl")
    assert [entry.step for entry in read_learner_history(run)] == [5]
    checkpoint, report = load_checkpoint(run), read_learner_report(run)
    expected = without_training_heads(random_weights(checkpoint.progress.network, 0))
    assert {name: array.shape for name, array in checkpoint.weights.items()} == {
        name: array.shape for name, array in expected.items()
    }
    assert checkpoint.progress.step == report.step == 5
    assert checkpoint.progress.held_out == report.held_out
    assert checkpoint.moments["stem/W/v"].shape == expected["stem/W"].shape
