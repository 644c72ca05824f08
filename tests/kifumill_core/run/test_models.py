"""Publishing and keeping models."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import (
    ModelRecord,
    ensure_first_model,
    model_record,
    model_sources,
    prune_models,
    publish_model,
    restore_model,
    succeed_model,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildCrashError
from tests.learning import TINY

SAMPLES = Path(__file__).parents[2] / "data/formats"


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def latest(run):
    return (run.models / "latest.onnx").read_bytes()


def test_racing_publishers_each_get_a_generation_of_their_own(run):
    models = [bytes([number]) for number in range(16)]
    with ThreadPoolExecutor(8) as threads:
        generations = list(threads.map(lambda model: publish_model(run, model, "user"), models))
    assert sorted(generations) == list(range(16))
    assert [run.model(generation).read_bytes() for generation in generations] == models
    assert latest(run) == run.model(15).read_bytes()


def test_publishing_the_newest_model_again_adds_nothing(run):
    assert [publish_model(run, model, "user") for model in (b"a", b"a", b"b", b"a")] == [0, 0, 1, 2]


def test_a_learner_cannot_replace_a_model_that_it_has_not_seen(run):
    publish_model(run, b"beaten", "user")
    publish_model(run, b"newcomer", "user")
    assert succeed_model(run, 0, b"ours", "lineage") is None
    assert latest(run) == b"newcomer"


@pytest.mark.slow
def test_a_restart_keeps_the_models_and_mends_the_link(run):
    assert ensure_first_model(run, Config(network=TINY)) == 0
    assert model_record(run, 0).origin == "random"
    run.model(1).write_bytes(b"written just before a kill")
    assert ensure_first_model(run, Config(network=TINY)) == 1
    assert latest(run) == b"written just before a kill"


@pytest.mark.slow
def test_a_users_model_can_be_the_first(run, tmp_path):
    (tmp_path / "mine.onnx").write_bytes(random_model(TINY, 5))
    config = Config(network=NetworkSettings(first_model=str(tmp_path / "mine.onnx")))
    ensure_first_model(run, config)
    assert (latest(run), model_record(run, 0).origin) == (random_model(TINY, 5), "user")


@pytest.mark.slow
def test_a_bad_first_model_leaves_the_run_without_one(run, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    with pytest.raises(KifumillError, match=r"bad\.onnx"):
        ensure_first_model(
            run, Config(network=NetworkSettings(first_model=str(tmp_path / "bad.onnx")))
        )
    assert run.generations() == []


def test_retention_spares_the_first_the_pinned_and_the_newest(run):
    for number in range(8):
        publish_model(run, bytes([number]), "learner")
    (run.models / "000003.keep").touch()
    prune_models(run, keep=0)
    assert len(run.generations()) == 8
    prune_models(run, keep=2)
    assert run.generations() == [0, 3, 6, 7]
    assert len(list(run.models.glob("*.json"))) == 4


def test_the_stored_sample_of_a_record_still_loads(run):
    sample = Path(__file__).parents[2] / "data/formats/model-record-1.json"
    shutil.copy(sample, run.models / "000004.json")
    assert model_record(run, 4) == ModelRecord(1, "learner", "0123456789abcdef")
    assert model_record(run, 5).origin == "user"


@pytest.mark.slow
@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_cut_newest_model_gives_way_to_the_last_sound_one(run, caplog, has_hashes):
    models = [random_model(TINY, seed) for seed in range(3)]
    for incumbent, model in zip((None, 0, 1), models, strict=True):
        record = run.model(succeed_model(run, incumbent, model, "ours")).with_suffix(".json")
        if not has_hashes:
            record.write_text('{"format":1,"origin":"learner","lineage":"ours"}')
    os.truncate(run.model(2), 1000)
    assert ensure_first_model(run, Config()) == 3
    assert (run.generations(), latest(run)) == ([0, 1, 3], models[1])
    assert model_record(run, 3).lineage == "ours"
    assert (run.models / "000002.damaged").read_bytes() == models[2][:1000]
    assert f"{run.model(2)} is damaged" in caplog.text


@pytest.mark.parametrize("fault", ["Killed", "MemoryError", "std::bad_alloc"])
def test_a_model_that_there_is_no_memory_to_try_is_not_set_aside(run, monkeypatch, fault):
    def fail(*_, **__):
        raise ChildCrashError(fault)

    for incumbent, model in ((None, b"first"), (0, b"second")):
        succeed_model(run, incumbent, model, "ours")
    shutil.copy(SAMPLES / "model-record-1.json", run.models / "000001.json")  # it has no hash
    monkeypatch.setattr("kifumill_core.network.onnx.trial.ask_child", fail)
    with pytest.raises(KifumillError, match="too little memory"):
        ensure_first_model(run, Config())
    assert run.generations() == [0, 1]


@pytest.mark.slow
def test_a_rollback_whose_copy_is_cut_does_not_bring_back_the_model_that_it_left(run):
    for model in (b"good", b"bad"):
        publish_model(run, model, "learner")
    lineage = model_record(run, restore_model(run, 0)).lineage
    os.truncate(run.model(2), 0)
    assert ensure_first_model(run, Config()) == 3
    assert (latest(run), model_record(run, 3).lineage) == (b"good", lineage)


def test_the_stored_sample_of_a_rollbacks_record_still_loads(run):
    shutil.copy(SAMPLES / "model-record-1-rollback.json", run.models / "000004.json")
    record = model_record(run, 4)
    assert (record.restores, record.descent.name) == (3, "mine.onnx")


@pytest.mark.slow
def test_a_run_whose_only_model_is_cut_names_it(run):
    ensure_first_model(run, Config(network=TINY))
    os.truncate(run.model(0), 0)
    with pytest.raises(KifumillError, match=r"000000\.onnx: not an ONNX model.* delete it"):
        ensure_first_model(run, Config())
    run.model(0).unlink()
    assert ensure_first_model(run, Config(network=TINY)) == 0


def test_where_a_model_came_from_outlives_the_model(run):
    for number in range(4):
        publish_model(run, bytes([number]), "learner")
    sample = Path(__file__).parents[2] / "data/formats/model-record-1-source.json"
    shutil.copy(sample, run.models / "000001.json")
    prune_models(run, keep=1)
    assert run.generations() == [0, 3]
    assert {number: each.name for number, each in model_sources(run).items()} == {1: "epoch7.onnx"}
