"""The watched folder."""

import errno
import hashlib
import os
import shutil
import threading
from pathlib import Path

import onnx
import pytest

from kifumill_core.config import Config
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.graph import from_onnx
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import model_record, publish_model
from tests.learning import TINY, wait_until
from tests.models import crashing_model, needs_x86
from trainer.learner import inbox as inbox_module
from trainer.learner.inbox import Inbox, NewestModel, watch_inbox


@pytest.fixture
def run(tmp_path):
    run = RunFolder.create(tmp_path)
    run.inbox.mkdir()
    return run


def settle(inbox):
    for _ in range(3):
        inbox.poll()


def published(run):
    return [run.model(generation).read_bytes() for generation in run.generations()]


@pytest.mark.slow
def test_models_are_served_once_each_oldest_first_even_across_a_restart(run):
    models = [random_model(TINY, seed) for seed in range(3)]
    for age, name in enumerate(["z.onnx", "A.ONNX"]):
        (run.inbox / name).write_bytes(models[age])
        os.utime(run.inbox / name, (age, age))
    (run.inbox / "notes.txt").write_text("not a model")
    settle(Inbox(run, keep_models=0))
    restarted = Inbox(run, keep_models=0)
    settle(restarted)
    assert published(run) == models[:2]
    (run.inbox / "z.onnx").write_bytes(models[2])
    settle(restarted)
    assert published(run) == models
    assert model_record(run, 2).origin == "user"
    source = model_record(run, 1).source
    assert (source.name, source.sha256) == ("A.ONNX", hashlib.sha256(models[1]).hexdigest())


@pytest.mark.slow
def test_a_half_written_model_is_ignored_until_it_is_whole(run, caplog):
    model, inbox = random_model(TINY, 0), Inbox(run, keep_models=0)
    for length in (0, len(model) // 2, len(model) - 6, len(model) - 1):
        (run.inbox / "new.onnx").write_bytes(model[:length])
        settle(inbox)
        assert published(run) == []
    assert caplog.text.count("new.onnx") == 1
    (run.inbox / "new.onnx").write_bytes(model)
    inbox.poll()
    assert published(run) == []
    inbox.poll()
    assert published(run) == [model]


@pytest.mark.slow
@pytest.mark.parametrize("side_file", ["new.onnx.data", "weights.bin"])
def test_a_model_waits_for_the_whole_of_its_side_file(run, side_file):
    model, inbox = random_model(TINY, 0), Inbox(run, keep_models=0)
    proto = onnx.load_model_from_string(model)
    onnx.save(proto, run.inbox / "new.onnx", save_as_external_data=True, location=side_file)
    weights = (run.inbox / side_file).read_bytes()
    (run.inbox / side_file).write_bytes(weights[:-100])
    settle(inbox)
    assert published(run) == []
    (run.inbox / side_file).write_bytes(weights)
    settle(inbox)
    assert [from_onnx(found)["hidden/W"].tolist() for found in published(run)] == [
        from_onnx(model)["hidden/W"].tolist()
    ]


@pytest.mark.slow
def test_the_watcher_outlasts_a_full_disk(run, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")] * 2

    def publish(*arguments):
        if failures:
            raise failures.pop()
        return publish_model(*arguments)

    monkeypatch.setattr(inbox_module, "publish_model", publish)
    monkeypatch.setattr(inbox_module, "_POLL_SECONDS", 0.01)
    (run.inbox / "new.onnx").write_bytes(random_model(TINY, 0))
    stop = threading.Event()
    watcher = threading.Thread(target=watch_inbox, args=(run, Config(), stop))
    watcher.start()
    try:
        wait_until(run.generations)
    finally:
        stop.set()
        watcher.join()


def test_the_stored_sample_of_what_was_served_still_loads(run):
    sample, model = Path(__file__).parents[2] / "data/formats", run.inbox / "mine.onnx"
    shutil.copy(sample / "inbox-1.json", run.path / "inbox.json")
    shutil.copy(sample / "model-1.onnx", model)
    os.utime(model, (1, 1))
    settle(Inbox(run, keep_models=0))
    assert published(run) == []


@pytest.mark.slow
@needs_x86
def test_a_model_that_crashes_the_runtime_is_refused_and_the_next_is_served(run, caplog):
    (run.inbox / "crash.onnx").write_bytes(crashing_model())
    (run.inbox / "good.onnx").write_bytes(random_model(TINY, 0))
    settle(Inbox(run, keep_models=0))
    assert published(run) == [random_model(TINY, 0)]
    assert caplog.text.count("crash.onnx: the model crashed ONNX Runtime") == 1


@pytest.mark.slow
def test_a_model_that_is_cut_under_a_live_trainer_is_replaced(run):
    for seed in range(2):
        publish_model(run, random_model(TINY, seed), "learner")
    newest = NewestModel(run)
    os.truncate(run.model(1), 1000)
    settle(newest)
    assert (run.generations(), published(run)) == ([0, 2], [random_model(TINY, 0)] * 2)
