"""The network has one description, which everything else follows."""

import hashlib
import threading

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.description import HEADS, settings_of
from kifumill_core.network.initial import random_model, random_weights
from kifumill_core.network.layers import SQUARES, Convolution, Dense, Head, SigmoidLoss
from kifumill_core.network.onnx.graph import from_onnx
from kifumill_core.network.weights import without_training_heads
from kifumill_core.run.reports.learner import read_learner_report
from tests.learning import TINY, needs_chainer, needs_torch, run_with_games, tiny_config
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.running import run_learner

MOBILITY = Head(
    "mobility",
    lambda trunk: [
        Convolution("mobile_squares", trunk.name, trunk.channels, 2, size=1),
        Dense("mobile", "mobile_squares", 2 * SQUARES, 1, gain=0.1),
    ],
    SigmoidLoss(lambda minibatch, _: np.float32(minibatch.legal().sum(axis=1) > 10)),
    weight=lambda _: 0.5,
)


@pytest.fixture
def add_head():
    heads = list(HEADS)
    yield lambda: HEADS.append(MOBILITY)
    HEADS[:] = heads


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        (NetworkSettings(), "ecaaa70bc5425b7b"),
        (NetworkSettings(blocks=5, channels=24, history_units=6), "c85a52ba6a89b67a"),
        (NetworkSettings(global_pooling=False), "decef5a7dc0fad7b"),
    ],
)
def test_a_seed_gives_the_weights_that_it_gave_in_the_first_release(settings, digest):
    settings = replace(settings, value_head="flat")
    weights = without_training_heads(random_weights(settings, seed=3))
    data = b"".join(name.encode() + weights[name].tobytes() for name in sorted(weights))
    assert hashlib.sha256(data).hexdigest().startswith(digest)
    assert settings_of(weights) == settings


@pytest.mark.slow
@needs_chainer
@pytest.mark.parametrize("backend", ["chainer", pytest.param("torch", marks=needs_torch)])
@pytest.mark.usefixtures("few_health_samples")
def test_one_more_head_is_trained_reported_exported_and_played(tmp_path, add_head, backend):
    add_head()
    run = run_with_games(tmp_path)
    run_learner(
        run, tiny_config(publish_steps=100, backend=backend), -1, threading.Event(), steps=30
    )

    report, model = read_learner_report(run), run.model(1).read_bytes()
    assert report.held_out.others["mobility"] < 0.7 * report.first_held_out.others["mobility"]
    assert "mobility" in str(report.training)
    outputs = onnxruntime.InferenceSession(model).get_outputs()
    assert [each.name for each in outputs] == ["output_policy", "output_value", "output_mobility"]
    leaves = trial_leaves((), 8, seed=0)
    by_onnx, by_chainer = (
        answer(
            open_evaluator(model, EvaluatorSettings(backend=name, precision="fp32"), -1, 8), leaves
        )
        for name in ("onnxruntime", "chainer")
    )
    assert drift(by_onnx, by_chainer).largest < 1e-4


@pytest.mark.slow
@needs_chainer
def test_training_heads_are_learned_and_saved_but_are_in_no_model(tmp_path):
    run = run_with_games(tmp_path)
    run_learner(run, tiny_config(publish_steps=100), -1, threading.Event(), steps=30)

    report, model = read_learner_report(run), run.model(1).read_bytes()
    for head in ("soft_policy", "material"):
        assert report.training.others[head] < report.first_training.others[head]
    outputs = onnxruntime.InferenceSession(model).get_outputs()
    assert [each.name for each in outputs] == ["output_policy", "output_value"]
    layers = [
        {name.partition("/")[0] for name in weights}
        for weights in (load_checkpoint(run).weights, from_onnx(model))
    ]
    assert layers[0] - layers[1] == {"soft", "material"}


@pytest.mark.slow
@needs_chainer
def test_models_and_checkpoints_from_before_a_new_head_still_open(tmp_path, add_head):
    model, run = random_model(TINY, 0), run_with_games(tmp_path)
    run_learner(run, tiny_config(), -1, threading.Event(), steps=2)
    add_head()
    assert "mobile/W" not in from_onnx(model)
    run_learner(run, tiny_config(), -1, threading.Event(), steps=2)
    assert read_learner_report(run).step == 4
