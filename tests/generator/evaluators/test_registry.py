import gc
import logging
import os
import weakref
from contextlib import nullcontext
from itertools import product
from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import helper, numpy_helper

from generator.evaluators import registry
from generator.evaluators.accuracy import Answers, answer, drift, trial_leaves
from generator.evaluators.onnx import back_ends as onnx_gpu
from generator.evaluators.onnx.bound import BoundEvaluator
from generator.evaluators.onnx.providers import CPU
from generator.evaluators.registry import check_device, open_evaluator
from generator.evaluators.table import BACK_ENDS
from kifumill_core.config.evaluator import Backend, EvaluatorSettings, Precision
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.onnx.intake import check_model
from kifumill_core.network.weights import fold_norms
from kifumill_core.records.legality import pack_game
from kifumill_core.shogi.encoding import encode_positions
from kifumill_core.shogi.leaves import HISTORY_OFFSET, MOVE_NUMBER_OFFSET, new_leaves
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import needs_torch
from tests.models import edit_weight, foreign_model, plain_answers

FORMS = [
    {},
    {"hand_planes": 119},
    {"hand_planes": 86},
    {"batch": 1},
    {"batch": 7, "hand_planes": 119},
    {"recurrent": True},
    {"opset": 9},
]


def opened(model, gpu=-1, batch_size=16, games=(), **settings):
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return open_evaluator(data, EvaluatorSettings(**settings), gpu, batch_size, games)


@pytest.fixture(scope="module")
def leaves():
    return trial_leaves((), 40, seed=9)


def test_onnx_runtime_and_chainer_agree_in_fp32(leaves):
    weights = random_weights(NetworkSettings(blocks=2, channels=16), seed=0)
    for head in ("policy/W", "outcome/W"):
        weights[head] *= 30
    model = to_onnx(fold_norms(weights))
    wanted = plain_answers(model, leaves)
    assert wanted.logits.std() > 0.5 and wanted.values.std() > 0.03
    runtime, chainer = opened(model, precision="fp32"), opened(model, backend="chainer")
    assert "ONNX Runtime" in runtime.description and "Chainer" in chainer.description
    assert drift(wanted, answer(runtime, leaves)).largest < 1e-5
    assert drift(answer(runtime, leaves), answer(chainer, leaves)).largest < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_model_gives_its_own_answers(form, leaves):
    model = foreign_model(**form)
    evaluator = opened(model, precision="fp32")
    assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_int8_is_the_default_and_stays_close(form, leaves):
    model = foreign_model(**form)
    evaluator = opened(model)
    loss = drift(plain_answers(model, leaves), answer(evaluator, leaves))
    assert evaluator.description.endswith("int8")
    assert 0 < loss.policy_kl < 0.003 and loss.value_error < 0.005


@pytest.mark.parametrize("limit", ["max_policy_kl", "max_value_error"])
def test_either_limit_keeps_a_model_in_fp32(limit, caplog):
    caplog.set_level(logging.INFO, "generator")
    assert opened(foreign_model(), **{limit: 1e-7}).description.endswith("fp32")
    assert "runs in fp32, not int8: that would give policy KL" in caplog.text


def test_a_model_that_int8_would_spoil_runs_in_fp32(leaves):
    """One huge channel, which nothing reads, leaves the others no levels."""
    model = edit_weight(foreign_model(), 11, lambda bias: bias + np.eye(8)[0] * 1e4)
    edit_weight(model, 12, lambda filters: filters * (np.arange(8) > 0)[:, None, None])
    evaluator = opened(model)
    assert evaluator.description.endswith("fp32")
    assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 1e-4


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_answers_depend_on_neither_the_batch_nor_the_loading(precision, leaves):
    games = [random_game(seed) for seed in range(5)]
    evaluators = [opened(foreign_model(), -1, n, games, precision=precision) for n in (16, 3, 1)]
    first, *others = (answer(evaluator, leaves) for evaluator in evaluators)
    assert all(drift(first, other).largest < 1e-6 for other in others)


def test_an_evaluator_says_whether_it_reads_history(cpu_as_gpu):
    for recurrent in (False, True):
        model = foreign_model(recurrent=recurrent)
        evaluators = opened(model), opened(model, precision="fp32"), opened(model, gpu=0)
        assert [evaluator.reads_history for evaluator in evaluators] == [recurrent] * 3


def test_only_the_rows_asked_for_are_written(leaves):
    leaves.logits[:], leaves.values[:] = 99, 99
    opened(foreign_model(batch=4)).evaluate(leaves, 5)
    assert (leaves.values == 99).tolist() == [False] * 5 + [True] * 35
    assert np.flatnonzero(leaves.logits == 99)[0] == leaves.offsets[5]


def test_positions_come_from_the_games_when_there_are_enough():
    games = [random_game(seed) for seed in range(3)]
    packed = np.concatenate([pack_game(game).positions for game in games])
    every = new_leaves(len(packed))
    encode_positions(packed, np.zeros(len(packed), bool), every)
    entries = [(1 + pack_game(game).move_labels).tolist() for game in games]
    recent = [(each[:ply][::-1] + [0] * 16)[:16] for each in entries for ply in range(len(each))]
    every.features[:, HISTORY_OFFSET:].view(np.uint16)[:] = recent
    played = set(map(bytes, every.features))
    for count in (3, 1):
        features = trial_leaves(games[:count], 50, seed=0).features
        assert len(set(features[:, MOVE_NUMBER_OFFSET])) > 5
        features[:, MOVE_NUMBER_OFFSET] = 0
        assert (set(map(bytes, features)) <= played) == (count == 3)


def test_drift_is_the_mean_kl_over_legal_moves():
    offsets = np.array([0, 2, 2, 3])
    even = Answers(offsets, np.array([5.0, 5.0, 1.0]), np.array([0.5, 0.5, 0.5]))
    tilted = Answers(offsets, np.array([np.log(3), 0.0, 7.0]), np.array([0.8, 0.5, 0.5]))
    assert drift(even, tilted) == pytest.approx((0.5 * np.log(4 / 3) / 3, 0.1, 6.0))


def test_an_evaluator_is_freed_as_soon_as_it_is_dropped():
    """A cycle would keep a GPU's memory until the collector happened to run."""
    gc.disable()
    try:
        for limit in (0.01, 0):
            evaluator = opened(foreign_model(), max_policy_kl=limit)
            session = weakref.ref(evaluator._session)
            del evaluator
            assert session() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_model_that_returns_nan_only_on_real_positions_is_refused(precision):
    """It takes the root of the side to move's kings less two. Intake's random planes have more."""
    model = foreign_model()
    model.graph.node[-1].output[0] = "chance"
    constants = {"king": np.array([7]), "axes": np.array([0, 2, 3]), "two": np.float32(2)}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    for kind, inputs, output, attributes in [
        ("Gather", ["input1", "king"], "plane", {"axis": 1}),
        ("ReduceSum", ["plane", "axes"], "kings", {"keepdims": 0}),
        ("Sub", ["kings", "two"], "spare", {}),
        ("Sqrt", ["spare"], "root", {}),
        ("Div", ["root", "root"], "one", {}),
        ("Mul", ["chance", "one"], "output_value", {}),
    ]:
        model.graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
    check_model(model.SerializeToString())
    with pytest.raises(KifumillError, match="returns NaN"):
        opened(model, batch_size=1, precision=precision)


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt", "chainer"])
def test_a_gpu_that_is_not_there_is_an_error(backend):
    with pytest.raises(KifumillError, match="GPU 99"):
        opened(foreign_model(), gpu=99, backend=backend)


@pytest.mark.parametrize("settings", [{"backend": "tensorrt"}, {"precision": "fp16"}])
def test_a_gpus_settings_are_refused_on_the_cpu(settings):
    with pytest.raises(KifumillError, match=f"evaluator.{next(iter(settings))}"):
        check_device(EvaluatorSettings(**settings), -1)


@pytest.fixture
def cpu_as_gpu(monkeypatch, tmp_path):
    """The whole GPU path, with the CPU provider in the place of the others."""
    monkeypatch.setattr(registry, "prepare_gpu", lambda gpu: None)
    monkeypatch.setattr(registry, "candidates", lambda *_: None)
    monkeypatch.setattr(registry, "choose", lambda _, its, *__: replace(its, backend="onnxruntime"))
    monkeypatch.setattr(onnx_gpu, "require_libraries", lambda tensorrt: None)
    monkeypatch.setattr(onnx_gpu, "prepare_gpu", lambda gpu: "a card")
    monkeypatch.setattr(onnx_gpu, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(onnx_gpu, "cuda_providers", lambda *_: [(CPU, {})])
    monkeypatch.setattr(onnx_gpu, "tensorrt_providers", lambda *_: [(CPU, {})])
    monkeypatch.setattr(onnx_gpu, "BoundEvaluator", lambda s, _, name: BoundEvaluator(s, -1, name))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_runs_in_fp16_by_default(cpu_as_gpu, form, leaves):
    model = foreign_model(**form)
    evaluator = opened(model, gpu=0)
    assert evaluator.description == "ONNX Runtime, CUDA on GPU 0, fp16"
    assert 1e-5 < drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 0.03


def test_a_model_beyond_the_range_of_fp16_runs_in_tf32_with_a_warning(cpu_as_gpu, caplog):
    model = edit_weight(foreign_model(), 10, lambda filters: filters * 1e9)
    edit_weight(model, 12, lambda filters: filters / 1e9)
    evaluator = opened(model, gpu=0)
    assert evaluator.description.endswith("tf32")
    assert evaluator.fallback.startswith("runs in tf32, not fp16: that would give policy KL")
    assert [(each.levelname, each.message) for each in caplog.records] == [
        ("WARNING", f"this model {evaluator.fallback}")
    ]


def test_an_evaluator_reopens_at_each_higher_precision_in_turn(cpu_as_gpu, leaves):
    model = foreign_model()
    half = opened(model, gpu=0)
    exact = half.reopen().reopen()
    assert half.fallback == "" and exact.reopen is None
    assert (half.precision, exact.precision) == ("fp16", "fp32")
    assert exact.fallback.startswith("runs in fp32, not tf32: that gave NaN")
    assert drift(plain_answers(model, leaves), answer(exact, leaves)).largest < 1e-4


@pytest.mark.parametrize("backend", ["tensorrt", "chainer"])
def test_an_evaluator_in_fp32_leaves_tf32_to_the_learner(cpu_as_gpu, monkeypatch, backend):
    backends, before = [], dict(os.environ)
    monkeypatch.setattr(ChainerDevice, "open", lambda *asked: backends.append(asked))
    check_device(EvaluatorSettings(backend=backend, precision="fp32"), 0)
    assert os.environ == before
    assert backends == [(0, False, "fp32")] * (backend == "chainer")  # cuDNN would use TF32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "settings"),
    [
        (-1, {}),
        (-1, {"precision": "fp32"}),
        (-1, {"precision": "int8"}),
        (-1, {"backend": "chainer"}),
        pytest.param(-1, {"backend": "torch"}, marks=needs_torch),
        (0, {}),
    ],
)
def test_beside_play_a_child_prepares_a_large_model_to_the_same_answers(
    cpu_as_gpu, monkeypatch, leaves, gpu, settings
):
    model = to_onnx(fold_norms(random_weights(NetworkSettings(blocks=2, channels=128), seed=0)))
    wanted = answer(opened(model, gpu, **settings), leaves)
    monkeypatch.delattr(registry, "prepare")
    evaluator = open_evaluator(model, EvaluatorSettings(**settings), gpu, 16, beside_play=True)
    assert drift(wanted, answer(evaluator, leaves)).largest == 0


def test_a_precision_that_the_device_lacks_is_named_if_it_was_asked_for(cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(ChainerDevice, "open", lambda *_: ChainerDevice(compiled=True))
    model = to_onnx(fold_norms(random_weights(NetworkSettings(blocks=1, channels=8), seed=0)))
    asked, automatic = (opened(model, 0, backend="chainer", precision=p) for p in ("fp16", "auto"))
    assert asked.fallback.startswith("runs in fp32, not fp16: Chainer has fp16 only with cuDNN")
    assert (automatic.precision, automatic.fallback, automatic.reopen) == ("fp32", "", None)


def test_the_table_has_just_the_back_ends_that_the_settings_can_name():
    assert {"auto", *BACK_ENDS} == set(get_args(Backend))
    for back_end in BACK_ENDS.values():
        assert {mode.precision for mode in back_end.gpu_modes} == set(back_end.precisions(0))


@pytest.mark.parametrize(("name", "precision"), list(product(BACK_ENDS, get_args(Precision))))
def test_the_settings_take_just_the_pairs_that_the_table_has_on_some_device(name, precision):
    is_offered = any(BACK_ENDS[name].offers(precision, gpu) for gpu in (-1, 0))
    with nullcontext() if is_offered else pytest.raises(ValueError, match=name):
        EvaluatorSettings(backend=name, precision=precision)


@pytest.mark.slow
def test_a_model_that_the_child_refuses_is_named_once(caplog):
    with pytest.raises(KifumillError, match=r"^not an ONNX model"):
        open_evaluator(bytes(3 << 20), EvaluatorSettings(), -1, 16, beside_play=True)
    assert not caplog.records


def test_each_models_engine_is_built_once(cpu_as_gpu, monkeypatch):
    builds = []
    monkeypatch.setattr(onnx_gpu, "build_in_child", lambda model, _: builds.append(model))
    for seed in (0, 1, 0):
        assert "TensorRT" in opened(foreign_model(seed), gpu=0, backend="tensorrt").description
    assert len(builds) == len(set(builds)) == 2
