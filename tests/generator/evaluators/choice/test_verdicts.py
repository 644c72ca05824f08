"""The choice of a back end, among ones on the CPU that are slow, wrong, crash or hang."""

import os
import threading
import time

import msgspec
import numpy as np
import pytest

from generator.evaluators import registry
from generator.evaluators.accuracy import Answers, answer, drift, trial_leaves
from generator.evaluators.choice import candidates, trial, verdicts
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.system.cuda import Gpu
from kifumill_core.system.errors import KifumillError

AUTO = EvaluatorSettings()
MODEL = random_model(NetworkSettings(blocks=1, channels=8), seed=0)
CHILD = """
import os, sys, time
from generator.evaluators.standin import StandIn
from generator.evaluators.choice import trial_child

real = trial_child.open_evaluator

def open_on_cpu(model, settings, gpu, batch_size):
    if settings.backend == "tensorrt":
        os.abort()
    exact = real(model, type(settings)(precision="fp32"), -1, batch_size)

    def evaluate(leaves, rows):
        exact.evaluate(leaves, rows)
        if settings.backend == "torch":  # the fastest, and wrong in the second half of a batch
            leaves.logits[leaves.offsets[rows // 2] :] = 0
        else:
            time.sleep(0.3 if settings.backend == "onnxruntime" else 0.01)

    (evaluator := StandIn()).evaluate = evaluate
    return evaluator

trial_child.open_evaluator, trial_child._SECONDS = open_on_cpu, 0.01
trial_child.evaluation_rates.__globals__["_ROUNDS"] = 2
trial_child.serve(trial_child.Trial, trial_child.run_trial)
"""


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "cache_folders", lambda: [tmp_path])
    monkeypatch.setattr(verdicts, "prepare_gpu", lambda gpu: Gpu("A", 1024, (9, 0)))
    monkeypatch.setattr(verdicts, "driver_cuda_version", lambda: (13, 0))
    monkeypatch.setattr(verdicts, "library_versions", lambda: ["torch 2"])
    monkeypatch.setattr(verdicts, "_chosen", {})
    monkeypatch.setattr(candidates, "_installed", lambda gpu: ["onnxruntime", "chainer"])


def use_child(monkeypatch, folder, source):
    (folder / "child_on_the_cpu.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(trial, "CHILD", "child_on_the_cpu")


class Trials(list):
    """Stands in for `Judge`, and lists the back ends that were tried."""

    def __init__(self):
        self.outcomes = {"onnxruntime": 1.0, "chainer": 2.0}

    def __call__(self, model, gpu, batch_size):
        return self

    def rate(self, settings):
        self.append(settings.backend)
        time.sleep(0.02)
        if isinstance(outcome := self.outcomes[settings.backend], str):
            raise KifumillError(outcome)
        return outcome


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.setattr(verdicts, "Judge", trials := Trials())
    return trials


def in_a_new_process(model=MODEL, settings=AUTO, gpu=0, batch_size=16):
    verdicts._chosen.clear()
    return verdicts.choose(model, settings, gpu, batch_size).backend


@pytest.mark.slow
def test_the_fastest_that_is_right_wins_and_the_wrong_and_the_crashing_are_named(
    monkeypatch, tmp_path, caplog
):
    use_child(monkeypatch, tmp_path, CHILD)
    every = ["torch", "onnxruntime", "tensorrt", "chainer"]
    monkeypatch.setattr(candidates, "_installed", lambda gpu: every)
    assert in_a_new_process(settings=EvaluatorSettings(convolutions="plain")) == "chainer"
    wrong, crashed = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert wrong.startswith("passing over torch (plain): it disagrees with the CPU (policy KL")
    assert crashed == "passing over tensorrt: it crashed (Aborted)"


def test_one_that_hangs_is_ended(monkeypatch, tmp_path):
    use_child(monkeypatch, tmp_path, "import os, time; os.read(0, 1 << 20); time.sleep(600)")
    monkeypatch.setattr(trial, "SECONDS", 0.3)
    with pytest.raises(KifumillError, match="on GPU 0: onnxruntime, chainer: it hung"):
        in_a_new_process()


def test_a_new_networks_flat_answers_hide_no_fault():
    exact = registry.open_evaluator(MODEL, EvaluatorSettings(precision="fp32"), -1, 16)
    wanted = answer(exact, trial_leaves((), 32, seed=0))
    halves = (each.astype(np.float16).astype(np.float32) for each in wanted[1:])
    assert trial.magnified_drift(wanted, Answers(wanted.offsets, *halves)).is_within(AUTO)
    for blind in (
        wanted._replace(logits=0 * wanted.logits),
        wanted._replace(values=0 * wanted.values + wanted.values.mean()),
    ):
        assert drift(wanted, blind).is_within(AUTO)
        assert not trial.magnified_drift(wanted, blind).is_within(AUTO)


def test_a_verdict_serves_other_weights_other_gpus_of_its_kind_and_smaller_batches(trials):
    retrained = random_model(NetworkSettings(blocks=1, channels=8), seed=1)
    assert in_a_new_process() == in_a_new_process(retrained, gpu=1, batch_size=4) == "chainer"
    assert len(trials) == 2


@pytest.mark.parametrize("change", ["gpu", "library", "shape", "batch", "precision", "damage"])
def test_trials_are_held_again_when_what_they_depend_on_changes(
    trials, monkeypatch, tmp_path, change
):
    in_a_new_process()
    trials.outcomes["onnxruntime"] = 3.0
    if change == "gpu":
        monkeypatch.setattr(verdicts, "prepare_gpu", lambda gpu: Gpu("B", 1024, (9, 0)))
    elif change == "library":
        monkeypatch.setattr(verdicts, "library_versions", lambda: ["torch 3"])
    elif change == "damage":
        next(tmp_path.glob("verdicts/*.json")).write_text("{")
    asked = {
        "shape": {"model": random_model(NetworkSettings(blocks=1, channels=16), seed=0)},
        "batch": {"batch_size": 32},
        "precision": {"settings": EvaluatorSettings(precision="fp32")},
    }
    assert in_a_new_process(**asked.get(change, {})) == "onnxruntime"


def test_a_verdict_of_version_1_still_serves(trials, tmp_path, pytestconfig):
    assert in_a_new_process() == "chainer"
    sample = pytestconfig.rootpath / "tests/data/formats/verdict-1.json"
    next(tmp_path.glob("verdicts/*.json")).write_bytes(sample.read_bytes())
    assert in_a_new_process() == "onnxruntime" and len(trials) == 2


def test_a_verdict_in_a_read_only_cache_serves_too(trials, monkeypatch, tmp_path):
    in_a_new_process()
    monkeypatch.setattr(verdicts, "cache_folders", lambda: [tmp_path, tmp_path / "own"])
    assert in_a_new_process() == "chainer" and len(trials) == 2


def test_of_workers_that_start_together_one_holds_the_trials(trials, monkeypatch):
    monkeypatch.setattr(verdicts, "_POLL_SECONDS", 0.01)
    found = []
    workers = [
        threading.Thread(target=lambda gpu=gpu: found.append(verdicts.choose(MODEL, AUTO, gpu, 16)))
        for gpu in range(8)
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, workers))
    assert [each.backend for each in found] == ["chainer"] * 8 and len(trials) == 2


def test_a_failure_is_named_at_each_start_and_forgiven_after_a_day(trials, tmp_path, caplog):
    trials.outcomes["chainer"] = "it crashed"
    assert in_a_new_process() == "onnxruntime"
    trials.outcomes["chainer"] = 2.0
    assert in_a_new_process() == "onnxruntime"
    assert caplog.text.count("passing over chainer: it crashed") == 2
    path = next(tmp_path.glob("verdicts/*.json"))
    kept = msgspec.json.decode(path.read_bytes())
    path.write_bytes(msgspec.json.encode(kept | {"time": kept["time"] - 86_401}))
    assert in_a_new_process() == "chainer"


def test_a_gpu_that_was_full_leaves_no_verdict(trials):
    trials.outcomes["chainer"] = "GPU 0 is out of memory for batches of 16"
    assert in_a_new_process() == "onnxruntime"
    trials.outcomes["chainer"] = 2.0
    assert in_a_new_process() == "chainer"


def test_an_evaluator_opens_on_the_winner_and_a_named_back_end_has_no_trial(trials, monkeypatch):
    monkeypatch.setattr(registry, "check_device", lambda *_: None)
    monkeypatch.setattr(registry, "_open_from", lambda _, settings: settings.backend)
    assert registry.open_evaluator(MODEL, EvaluatorSettings(backend="tensorrt"), 0, 8) == "tensorrt"
    assert not trials
    assert registry.open_evaluator(MODEL, AUTO, 0, 8) == "chainer"


def test_pytorch_by_name_is_tried_with_each_kind_of_convolution(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "triton")

    def kinds(**settings):
        field = candidates.candidates(EvaluatorSettings(backend="torch", **settings), 0)
        return [each.convolutions for each in field.values()]

    assert kinds() == ["triton", "fused", "plain"]
    assert kinds(precision="tf32") == ["fused", "plain"]


def test_with_nothing_installed_the_command_is_named(monkeypatch):
    monkeypatch.setattr(candidates, "_installed", lambda gpu: [])
    with pytest.raises(KifumillError, match="run `kifumill setup --gpu`"):
        in_a_new_process()
