"""The attention network: its layer against the definition, and every library against the others."""

import itertools

import msgspec
import numpy as np
import onnx
import pytest

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill.bench.peak import flops_a_position
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.cpu.packing import pack_network
from kifumill_core.network.description import settings_of
from kifumill_core.network.growing import grown_weights
from kifumill_core.network.layers import OFFSET_BETWEEN
from kifumill_core.network.onnx.attention import with_attention
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.onnx.program import read_program
from kifumill_core.network.onnx.unfolding import StartingModel
from kifumill_core.network.weights import fold_norms, without_training_heads
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import ATTENTION, encoded, needs_chainer, needs_torch, rough_weights, start


@pytest.fixture(scope="module")
def weights():
    return rough_weights(ATTENTION)


@pytest.fixture(scope="module")
def model(weights):
    return to_onnx(fold_norms(weights))


@pytest.fixture(scope="module")
def minibatch():
    return encoded(random_game(0, 12))


def answers(model, backend="onnxruntime"):
    evaluator = open_evaluator(model, EvaluatorSettings(backend=backend, precision="fp32"), -1, 8)
    assert not evaluator.fallback
    return answer(evaluator, trial_leaves((), 8, seed=0))


def attend(*inputs):
    from kifumill_core.network.chainer.attention import Attend

    return Attend(OFFSET_BETWEEN.T).apply(inputs)[0]


@needs_chainer
def test_the_layer_follows_its_definition():
    rng = np.random.default_rng(0)
    parts, biases = rng.standard_normal((81, 2, 4, 16)), rng.standard_normal((17, 17, 2))
    found = attend(parts.reshape(1, 81, -1), biases.reshape(-1, 2)).array.reshape(81, 2, 16)
    files, ranks = np.divmod(np.arange(81), 9)
    for square, head in itertools.product(range(81), range(2)):
        queries, keys, values, gates = parts[:, head].swapaxes(0, 1)
        bias = biases[files - files[square] + 8, ranks - ranks[square] + 8, head]
        shares = np.exp(keys @ queries[square] + bias)
        wanted = shares @ values / shares.sum() / (1 + np.exp(-gates[square]))
        np.testing.assert_allclose(found[square, head], wanted, atol=1e-9)


@needs_chainer
def test_the_layers_gradients_are_its_finite_differences():
    rng = np.random.default_rng(0)
    inputs = 0.5 * rng.standard_normal((2, 81, 128)), rng.standard_normal((289, 2))
    variables = [import_chainer().Variable(array) for array in inputs]
    output = attend(*variables)
    output.grad = output_grad = rng.standard_normal(output.shape)
    output.backward()
    for index, variable in enumerate(variables):
        moved, step = list(inputs), 1e-7 * rng.standard_normal(variable.shape)
        moved[index] = inputs[index] + step
        change = ((attend(*moved).array - output.array) * output_grad).sum()
        assert (variable.grad * step).sum() == pytest.approx(change, rel=1e-4)


@needs_chainer
@pytest.mark.parametrize("device", [ChainerDevice(), ChainerDevice(cudnn=True)])
def test_the_layouts_of_a_gpu_give_the_answers_and_gradients_of_the_cpu(weights, minibatch, device):
    def run(device):
        network, total = ResNet(weights, device), import_chainer().functions.sum
        heads = network(minibatch.features)
        sum(total(head * head) for head in heads.values()).backward()
        grads = [tensor.grad.ravel() for tensor in network.parameters().values()]
        folded = ResNet(fold_norms(weights), device)(minibatch.features)
        return heads["policy"].array, folded["policy"].array, np.concatenate(grads)

    for found, wanted in zip(run(device), run(ChainerDevice(compiled=True)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-4 * abs(wanted).max())


def test_a_model_has_dlshogis_ports_and_standard_operators_and_reads_back(weights, model):
    proto = onnx.load_model_from_string(model)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    ports = [port.name for port in (*proto.graph.input, *proto.graph.output)]
    assert ports == ["input1", "input2", "output_policy", "output_value"]
    np.testing.assert_equal(from_onnx(model), without_training_heads(fold_norms(weights)))
    assert settings_of(from_onnx(model)) == ATTENTION


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("chainer", marks=needs_chainer),
        pytest.param("torch", marks=[needs_torch, pytest.mark.slow]),
    ],
)
def test_each_library_plays_as_onnx_runtime_does(model, backend):
    assert drift(answers(model), answers(model, backend)).largest < 1e-4


def test_the_kernels_decline_it_and_onnx_runtime_plays_by_default(model):
    with pytest.raises(KifumillError, match="no attention"):
        pack_network(from_onnx(model))
    assert "ONNX Runtime" in open_evaluator(model, EvaluatorSettings(), -1, 8).description


@needs_chainer
@pytest.mark.parametrize("sharpness", [1, 4])
def test_fp16_stays_near_fp32_with_logits_whose_exponentials_it_cannot_hold(
    weights, minibatch, sharpness
):
    sharp = weights | {"block0parts/gamma": sharpness * weights["block0parts/gamma"]}
    exact, halved = (
        ResNet(fold_norms(sharp), device)(minibatch.features[:2])["policy"].array
        for device in (ChainerDevice(cudnn=True), ChainerDevice(cudnn=True, precision="fp16"))
    )
    assert halved.dtype == np.float16
    np.testing.assert_allclose(halved, exact, atol=0.02 * abs(exact).max())


def test_a_model_unfolds_to_weights_that_answer_as_it_does(model, minibatch):
    starting = StartingModel(model)
    unfolded, graph = starting.trainable(minibatch.features)
    assert (starting.network, graph) == (ATTENTION, b"")
    assert drift(answers(model), answers(to_onnx(fold_norms(unfolded)))).largest < 1e-4


@needs_chainer
@pytest.mark.parametrize(("blocks", "channels"), [(3, 24), (2, 32), (4, 40)])
def test_it_grows_with_the_same_answers_and_all_of_it_learns(
    weights, model, minibatch, blocks, channels
):
    larger = msgspec.structs.replace(ATTENTION, blocks=blocks, channels=channels)
    large = grown_weights(weights, larger)
    assert settings_of(large) == larger
    assert drift(answers(model), answers(to_onnx(fold_norms(large)))).largest < 1e-4
    learner = start(large, LearnerSettings(weight_decay=0))
    for _ in range(3):
        learner.step(minibatch, 0.001)
    trained = learner.state().weights
    assert all((trained[name] != large[name]).mean() > 0.6 for name in large if "block" in name)


def test_pytorchs_evaluator_takes_each_attention_as_one_step(model):
    steps = with_attention(read_program(onnx.load_model_from_string(model))).steps
    assert [step.op for step in steps].count("FusedAttention") == ATTENTION.blocks


def test_its_arithmetic_is_counted():
    residual, attention = (
        flops_a_position(NetworkSettings(block=block, blocks=3, channels=64))
        for block in ("residual", "attention")
    )
    a_square = (4 + 1 + 9 + 1) * 64 * 64 + 2 * 81 * 64
    assert attention - residual == 2 * 81 * 3 * (a_square - 18 * 64 * 64)
