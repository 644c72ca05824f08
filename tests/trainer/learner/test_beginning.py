"""Going on from a user's model, and growing a network."""

import threading

import msgspec
import numpy as np
import pytest

from generator.evaluators.accuracy import answer, drift
from generator.evaluators.registry import open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.description import settings_of
from kifumill_core.network.growing import grown_weights
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.onnx.unfolding import StartingModel
from kifumill_core.network.weights import fold_norms
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import (
    RECURRENT,
    TINY,
    encoded,
    leaves_with_history,
    needs_chainer,
    needs_torch,
    rough_weights,
    run_with_games,
    start,
    tiny_config,
)
from tests.models import foreign_model
from trainer.backends.protocol import State
from trainer.backends.registry import open_backend
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.running import run_learner

pytestmark = [needs_chainer, pytest.mark.usefixtures("few_health_samples")]
BACKENDS = ["chainer", pytest.param("torch", marks=needs_torch)]
ENTERING = NetworkSettings(blocks=3, channels=8, history_units=4, entering_king=True)


def our_model(network=RECURRENT):
    return to_onnx(fold_norms(rough_weights(network)))


def exported(*arguments, **options):
    from tests.torch_models import exported_model

    return exported_model(*arguments, **options)


def difference(first, second, backend="onnxruntime"):
    leaves, settings = leaves_with_history(24), EvaluatorSettings(backend=backend, precision="fp32")
    wanted = answer(open_evaluator(first, EvaluatorSettings(precision="fp32"), -1, 24), leaves)
    return drift(wanted, answer(open_evaluator(second, settings, -1, 24), leaves)).largest


def train(run, steps, network=TINY, match=None, **learner):
    config = msgspec.structs.replace(tiny_config(**learner), network=network)
    run_learner(run, config, -1, threading.Event(), steps, match)
    return read_learner_report(run)


def assert_goes_on_from(model, backend):
    """It answers as the model does: when exported, when measured, and in its first step."""
    minibatch = encoded(random_game(0, 40), random_game(1, 40))
    weights, graph = StartingModel(model).trainable(minibatch.features)
    learner = open_backend(LearnerSettings(backend=backend), -1)
    learner.restore(State(0, weights, {}, weights, graph))
    assert difference(model, learner.export(weights)) < 1e-3
    measured = learner.measure(weights, [minibatch])
    first, *_, last = learner.read_losses([learner.step(minibatch, 0.002) for _ in range(6)])
    assert last[:, 0].sum() < first[:, 0].sum()
    trained = learner.state().weights
    assert [name for name in weights if np.array_equal(weights[name], trained[name])] == []
    return measured, first


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_our_own_model_is_trained_from_just_what_it_answers(backend):
    measured, first = assert_goes_on_from(our_model(ENTERING), backend)
    np.testing.assert_allclose(first, measured, rtol=1e-3)
    minibatch, weights = encoded(random_game(0, 40), random_game(1, 40)), rough_weights(ENTERING)
    original = start(weights, LearnerSettings()).measure(weights, [minibatch])
    np.testing.assert_allclose(measured[:2], original[:2], rtol=1e-4)  # a model's two heads


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize(
    ("style", "options"),
    [
        ("resnet", {"fold": False}),
        ("swish", {"hand_planes": 119}),
        ("senet", {"opset": 11}),
        ("wideresnet", {}),
        ("transformer", {"fold": False}),
    ],
)
def test_each_of_dlshogis_layouts_is_trained_from_just_what_it_answers(style, options):
    assert_goes_on_from(exported(style, **options), "torch")


@pytest.mark.slow
@pytest.mark.parametrize("foreign", [False, pytest.param(True, marks=needs_torch)])
def test_a_run_begins_with_the_model_follows_it_at_once_and_resumes_without_it(tmp_path, foreign):
    model = foreign_model().SerializeToString() if foreign else our_model()
    (path := tmp_path / "mine.onnx").write_bytes(model)
    run, backend = run_with_games(tmp_path / "run"), "auto"
    settings = {"start_from": str(path), "backend": backend, "learning_rate": 1e-6}
    train(run, 1, **settings, batch_size=256)
    assert run.generations() == [0, 1] and difference(model, run.model(0).read_bytes()) == 0
    moved = difference(model, run.model(1).read_bytes())  # by batch norm's running statistics
    assert 0 < moved < 0.2 * difference(model, random_model(TINY, 0))
    path.unlink()
    assert train(run, 2, **settings).step == 3
    assert run.generations() == [0, 1, 2]
    if foreign:
        with pytest.raises(KifumillError, match=r'learner\.backend = "torch"'):
            train(run, 1, backend="chainer")
        assert train(run, 1).device.startswith("PyTorch")


@pytest.mark.slow
def test_a_model_that_is_also_the_first_model_must_be_beaten(tmp_path):
    (path := tmp_path / "mine.onnx").write_bytes(our_model(TINY))
    run = run_with_games(tmp_path / "run")
    train(run, 2, NetworkSettings(first_model=str(path)), lambda *_: 0.5, start_from=str(path))
    assert run.generations() == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "backend", "message"),
    [
        ({}, "chainer", 'set learner.backend = "torch"'),
        ({"hand_planes": 86}, "auto", "AobaZero's layout, .* give it as network.first_model"),
        pytest.param({"batch": 4}, "torch", "export it with a free one", marks=needs_torch),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_at_once(tmp_path, form, backend, message):
    (path := tmp_path / "m.onnx").write_bytes(foreign_model(**form).SerializeToString())
    run = run_with_games(tmp_path / "run", [])
    with pytest.raises(KifumillError, match=f"m.onnx: .*{message}"):
        train(run, None, start_from=str(path), backend=backend)
    assert run.generations() == []


@pytest.mark.parametrize("evaluator", BACKENDS)
def test_a_network_with_the_entering_king_planes_reads_them_on_every_back_end(evaluator):
    weights = rough_weights(ENTERING)
    model = to_onnx(fold_norms(weights))
    weights["hand/W"][57:] = 0
    assert settings_of(from_onnx(model)) == ENTERING
    assert (
        difference(model, model, evaluator) < 1e-4 < difference(model, to_onnx(fold_norms(weights)))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("blocks", "channels"), [(3, 8), (4, 8), (3, 40), (6, 24)])
def test_a_grown_network_answers_as_before_and_all_of_it_learns(blocks, channels):
    small = rough_weights(ENTERING)
    large = grown_weights(
        small, msgspec.structs.replace(ENTERING, blocks=blocks, channels=channels)
    )
    assert (settings_of(large).blocks, settings_of(large).channels) == (blocks, channels)
    assert difference(to_onnx(fold_norms(small)), to_onnx(fold_norms(large))) < 1e-4
    learner = start(large, LearnerSettings(weight_decay=0))
    for _ in range(3):
        learner.step(encoded(random_game(0, 16)), 0.001)
    trained = learner.state().weights
    assert all((trained[name] != large[name]).mean() > 0.9 for name in large if "block" in name)


@pytest.mark.slow
def test_a_run_grows_on_schedule_and_the_larger_network_takes_over_when_it_wins(tmp_path):
    run, scores = run_with_games(tmp_path / "run"), [0.5, 0.9]
    network = msgspec.structs.replace(TINY, growth=[[7, 2, 16]])

    def published():
        models = [from_onnx(run.model(n).read_bytes()) for n in run.generations()[1:]]
        return [settings_of(model).channels for model in models]

    report = train(run, 9, network, lambda *_: scores.pop(0))
    checkpoint = load_checkpoint(run)
    assert (checkpoint.progress.network.channels, checkpoint.state().step) == (16, 2)
    assert (report.divergences, published()) == (0, [8])
    train(run, 1, network, lambda *_: scores.pop(0), publish_steps=100)
    train(run, 1, network, pytest.fail, publish_steps=100)
    assert published() == [8, 16, 16]
    assert [entry.step for entry in read_learner_history(run)] == [5, 10, 11]
    with pytest.raises(KifumillError, match=r"network\.blocks = 2 and network\.channels = 16"):
        train(run, 1)


@pytest.mark.parametrize(
    "growth", ["[[9, 1, 64]]", "[[9, 4, 64], [9, 5, 64]]", "[[9, 99, 64]]", "[9]"]
)
def test_a_schedule_that_does_not_grow_is_refused(growth):
    with pytest.raises(KifumillError, match="growth"):
        load_config(None, [f"network.growth={growth}"])
