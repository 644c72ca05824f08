"""The PyTorch evaluator against ONNX Runtime, and its GPU code on a stand-in for CUDA."""

import contextlib
import gc
import threading
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from onnx import helper

from generator.evaluators import registry
from generator.evaluators.accuracy import Answers, answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from generator.evaluators.torch import back_end
from generator.evaluators.torch import evaluator as torch_evaluator
from generator.evaluators.torch.plan import convert_for_torch
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.onnx.intake import parse_model
from kifumill_core.network.torch.convolution import Convolver, by_cudnn_on_zeros
from kifumill_core.network.weights import fold_norms
from kifumill_core.shogi.leaves import HAND_OFFSET, MAX_MOVES, new_leaves
from kifumill_core.system.errors import KifumillError
from tests.aobazero import SFENS, leaves_of
from tests.learning import RECURRENT, rough_weights
from tests.models import edit_weight, foreign_model, plain_answers
from tests.torch_models import STYLES, exported_model


def opened(model, gpu=-1, batch_size=16, **settings):
    data = model if isinstance(model, bytes) else model.SerializeToString()
    chosen = EvaluatorSettings(**{"backend": "torch", "convolutions": "fused", **settings})
    return open_evaluator(data, chosen, gpu, batch_size)


def ours(network=RECURRENT, seed=0):
    return to_onnx(fold_norms(rough_weights(network, seed)))


def given(leaves):
    return Answers(leaves.offsets, leaves.logits[: leaves.offsets[-1]], leaves.values)


def assert_agrees(model, leaves, answers=None):
    wanted = plain_answers(model, leaves)
    assert wanted.logits.std() > 0.05 and wanted.values.std() > 1e-3
    assert drift(wanted, answers or given(leaves)).largest < 1e-4


@pytest.fixture
def leaves():
    return trial_leaves((), 37, seed=9)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "form",
    [{}, {"hand_planes": 119, "opset": 9}, {"fixed_batch": 5, "fold": False}, {"opset": 20}],
)
def test_dlshogis_styles_of_network_agree_with_onnx_runtime(style, form, leaves):
    model = exported_model(style, **form)
    assert_agrees(model, leaves, answer(opened(model), leaves))


@pytest.mark.parametrize(
    "make",
    [
        ours,
        lambda: ours(NetworkSettings()),
        lambda: foreign_model(recurrent=True),
        lambda: foreign_model(batch=7, hand_planes=119, opset=9),
    ],
)
def test_other_networks_agree_too(make, leaves):
    assert_agrees(model := make(), leaves, answer(opened(model), leaves))


def test_a_large_residual_network_agrees_and_is_one_call_for_each_convolution():
    model = random_model(NetworkSettings(blocks=10, channels=192), seed=0)
    leaves = trial_leaves((), 4, seed=0)
    assert drift(plain_answers(model, leaves), answer(opened(model, -1, 4), leaves)).largest < 1e-4
    plan, weights = convert_for_torch(*parse_model(model), "fp16")
    assert Counter(step.op for step in plan.steps) == {
        "FusedConv": 29,
        "GlobalAveragePool": 6,
        "Flatten": 2,
        "Gemm": 2,
        **dict.fromkeys(("Add", "Relu", "Chance"), 1),  # the heads'
    }
    kernels = [shape for _, shape in plan.weights.values() if len(shape) == 4]
    assert {count % 8 for shape in kernels for count in shape[:2]} == {0}
    assert plan.planes == (64, 64) and weights.dtype == np.float16


def test_batch_norm_after_the_sum_of_first_layers_is_folded_and_swish_is_one_step():
    plan, _ = convert_for_torch(*parse_model(exported_model("swish", fold=False)), "fp32")
    assert {"BatchNormalization", "Mul", "Sigmoid"}.isdisjoint(step.op for step in plan.steps)


def test_an_operator_that_it_lacks_is_named(caplog):
    model = foreign_model()
    model.graph.node[-1].input[0], logit = "bent", model.graph.node[-1].input[0]
    model.graph.node.insert(len(model.graph.node) - 1, helper.make_node("Atan", [logit], ["bent"]))
    with pytest.raises(KifumillError, match=r'lacks the operator Atan, .* = "onnxruntime"'):
        opened(model)
    assert not caplog.records


def test_without_pytorch_the_command_that_adds_it_is_named(monkeypatch):
    monkeypatch.setattr("kifumill_core.system.cuda.torch_installed", lambda gpu: False)
    with pytest.raises(KifumillError, match="run `kifumill setup --torch`"):
        opened(foreign_model())


class LazyStream:
    """As on a GPU, a graph runs some time after it is launched: here, only when waited for."""

    convolver, device, captures = staticmethod(lambda _: Convolver()), torch.device("cpu"), 0
    active, pinned_zeros = contextlib.nullcontext, staticmethod(np.zeros)

    def __init__(self, gpu):
        self.queued = []

    def release_unused_memory(self):
        pass

    def capture(self, work):
        LazyStream.captures += 1
        return lambda: self.queued.append(work)

    def wait(self):
        while self.queued:
            self.queued.pop(0)()


@pytest.fixture
def lazy_gpu(monkeypatch):
    monkeypatch.setattr(registry, "prepare_gpu", lambda gpu: None)
    monkeypatch.setattr("kifumill_core.system.cuda.torch_installed", lambda gpu: True)
    monkeypatch.setattr(back_end, "triton_installed", lambda: True)
    monkeypatch.setattr(torch_evaluator, "Stream", LazyStream)
    gc.collect()
    LazyStream.captures = 0


def test_models_of_one_shape_share_their_graphs_and_keep_their_own_answers(lazy_gpu):
    models = [ours(seed=seed) for seed in range(3)]
    evaluators = [opened(model, 0, precision="fp32") for model in models]
    assert LazyStream.captures == 2 * 4  # two lanes of four batch sizes, for all three
    batches = [
        (index % 3, trial_leaves((), rows, rows)) for index, rows in enumerate(range(2, 40, 4))
    ]
    waits = [evaluators[index].submit(leaves, len(leaves.values)) for index, leaves in batches]
    assert not batches[-1][1].values.all()
    for (index, leaves), wait in reversed(list(zip(batches, waits, strict=True))):
        wait()
        assert_agrees(models[index], leaves)


def test_two_threads_can_play_a_match_on_the_same_lanes(lazy_gpu):
    def play(evaluator, leaves, found):
        found += [answer(evaluator, leaves) for _ in range(10)]

    models = [foreign_model(seed) for seed in range(2)]
    sides = [(opened(each, 0, precision="fp32"), trial_leaves((), 20, 0), []) for each in models]
    threads = [threading.Thread(target=play, args=side) for side in sides]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for model, (_, leaves, found) in zip(models, sides, strict=True):
        assert_agrees(model, leaves, found[0])
        assert [drift(found[0], each).largest for each in found] == [0] * 10


@pytest.mark.parametrize("gpu", [-1, 0])
def test_a_few_rows_with_many_moves_take_a_batch_with_room_for_them(lazy_gpu, gpu):
    model, leaves = foreign_model(), new_leaves(7)
    leaves.features[:] = trial_leaves((), 7, 0).features
    leaves.offsets[1:] = np.cumsum([MAX_MOVES] * 7)
    leaves.labels[:] = np.random.default_rng(0).integers(2187, size=len(leaves.labels))
    assert_agrees(model, leaves, answer(opened(model, gpu, precision="fp32"), leaves))


def test_a_gpu_unpacks_aobazeros_planes(lazy_gpu):
    model, leaves = foreign_model(hand_planes=86), leaves_of(SFENS)
    assert_agrees(model, leaves, answer(opened(model, 0, precision="fp32"), leaves))


def test_a_gpu_runs_in_fp16_and_a_model_beyond_its_range_in_tf32(lazy_gpu, leaves):
    evaluator = opened(model := foreign_model(), 0)
    assert evaluator.description == "PyTorch on GPU 0, fused convolutions, fp16"
    assert 1e-5 < drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 0.03
    edit_weight(model, 10, lambda filters: filters * 1e9)
    edit_weight(model, 12, lambda filters: filters / 1e9)
    assert opened(model, 0).fallback == "runs in tf32, not fp16: its weights are too large"


INT8 = {"backend": "auto", "convolutions": "auto", "precision": "int8"}


def test_int8_stays_close_and_a_new_model_brings_its_own_ranges(lazy_gpu, leaves):
    network = NetworkSettings(blocks=2, channels=32)
    for seed in range(2):
        evaluator = opened(model := ours(network, seed), 0, **INT8)
        assert evaluator.description == "PyTorch on GPU 0, triton convolutions, int8"
        loss = drift(plain_answers(model, leaves), answer(evaluator, leaves))
        assert 1e-7 < loss.policy_kl < 1e-5 and loss.value_error < 0.001
    assert LazyStream.captures == 2 * 4


def test_a_model_that_int8_does_not_suit_runs_in_fp16(lazy_gpu):
    narrow, wide = (ours(NetworkSettings(blocks=1, channels=width)) for width in (8, 32))
    assert opened(narrow, 0, **INT8).fallback.startswith("runs in fp16, not int8: it has no trunk")
    strict = opened(wide, 0, **INT8, max_policy_kl=1e-7)
    assert strict.fallback.startswith("runs in fp16, not int8: that would give policy KL")


@pytest.mark.parametrize(("gpu", "key"), [(-1, "backend"), (0, "convolutions")])
def test_int8_names_the_setting_that_it_needs(lazy_gpu, gpu, key):
    with pytest.raises(KifumillError, match=f'"int8" on .* needs evaluator.{key}'):
        opened(foreign_model(), gpu, precision="int8")


def test_an_overflow_reaches_the_value_through_a_relu_that_turns_nan_into_zero(
    lazy_gpu, monkeypatch
):
    """Two pawns in hand overflow the first layer. The rows without one keep their answers."""

    def with_skip(x, kernel, skip, _, bias, *how):
        sums = torch.nn.functional.conv2d(x, kernel, bias, *how) + skip
        return torch.where(sums > 0, sums, 0)

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_skip)
    monkeypatch.setattr(LazyStream, "convolver", lambda _: Convolver((by_cudnn_on_zeros,)))
    weights = fold_norms(rough_weights(NetworkSettings(blocks=1, channels=8), 0))
    weights["hand/W"][:2] = 60_000
    leaves = trial_leaves((), 8, seed=0)
    leaves.features[:, HAND_OFFSET] = [0, 0, 3, 0, 0, 0, 3, 0]
    plan, flat = convert_for_torch(*parse_model(to_onnx(weights)), "fp16")
    fused = EvaluatorSettings(convolutions="fused", precision="fp16")
    values = answer(torch_evaluator.open_with_torch(plan, flat, fused, 0, 8), leaves).values
    assert np.flatnonzero(np.isnan(values)).tolist() == [2, 6]


def test_out_of_memory_is_one_line_and_no_higher_precision_is_tried(lazy_gpu, monkeypatch):
    def capture(stream, work):
        LazyStream.captures += 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(LazyStream, "capture", capture)
    with pytest.raises(KifumillError, match=r"^GPU 0 is out of memory .* lower worker.batch_size"):
        opened(foreign_model(), 0)
    assert LazyStream.captures == 1


def test_the_lanes_go_with_their_last_model_and_pytorchs_settings_stay(lazy_gpu):
    before = torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark
    gc.disable()
    try:
        evaluator = opened(foreign_model(), 0, precision="fp32")
        assert len(torch_evaluator._shared) == 1
        del evaluator
        assert len(torch_evaluator._shared) == 0
    finally:
        gc.enable()
    assert before == (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark)
