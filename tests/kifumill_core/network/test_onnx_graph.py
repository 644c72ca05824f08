"""A published model is the network that was trained, in dlshogi's layout."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from generator.evaluators.chainer import ChainerModel
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.onnx.intake import ModelSpec, check_model
from kifumill_core.network.weights import fold_norms, without_training_heads
from kifumill_core.shogi.encoding import unpack_planes
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.errors import KifumillError
from tests.learning import RECURRENT, TINY, leaves_with_history, needs_chainer, rough_weights

ROWS = 48
PLAIN = NetworkSettings(blocks=1, channels=8, global_pooling=False)


def run_onnx(model, features):
    input1 = np.empty((len(features), 62, 9, 9), np.float32)
    input2 = np.empty((len(features), 57, 9, 9), np.float32)
    unpack_planes(features, input1, input2)
    session = onnxruntime.InferenceSession(model)
    inputs = {"input1": input1, "input2": input2}
    if len(session.get_inputs()) == 3:
        inputs["history"] = features[:, HISTORY_OFFSET:].view(np.uint16).astype(np.int32)
    return session.run(["output_policy", "output_value"], inputs)


def test_a_random_model_is_valid_seeded_and_nearly_indifferent():
    model = random_model(TINY, 1)
    onnx.checker.check_model(model, full_check=True)
    assert check_model(model) == ModelSpec(57, None)
    assert model == random_model(TINY, 1) != random_model(TINY, 2)
    logits, values = run_onnx(model, sample_leaves(ROWS).features)
    assert 0 < logits.std() < 0.3
    assert abs(values - 0.5).max() < 0.1


@pytest.mark.slow
def test_a_random_model_needs_no_chainer():
    script = "import sys, kifumill_core.network.initial; sys.exit('chainer' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@needs_chainer
def test_the_published_model_computes_what_the_training_network_does(monkeypatch):
    monkeypatch.setattr("kifumill_core.network.chainer.compiled.NORM_DECAY", 0.0)
    features = leaves_with_history(ROWS).features
    network = ResNet(rough_weights(RECURRENT), ChainerDevice.open(-1))
    policy, value, *_ = network(features).values()  # its statistics become the running ones
    logits, values = run_onnx(to_onnx(fold_norms(network.weights())), features)
    np.testing.assert_allclose(logits, policy.array, atol=2e-3)
    np.testing.assert_allclose(values, 1 / (1 + np.exp(-value.array)), atol=1e-3)


@needs_chainer
@pytest.mark.parametrize("layers", [{}, {"cudnn": True}, {"compiled": True}])
@pytest.mark.parametrize("network", [PLAIN, RECURRENT])
@pytest.mark.parametrize("rows", [1, 2, ROWS])
def test_chainer_agrees_with_onnx_runtime(layers, network, rows):
    model, leaves = to_onnx(fold_norms(rough_weights(network))), leaves_with_history(rows + 1)
    evaluator = ChainerModel(from_onnx(model), ChainerDevice(**layers))
    evaluator.evaluate(leaves, rows)
    assert evaluator.reads_history == (network is RECURRENT)
    logits, values = run_onnx(model, leaves.features[:-1])
    for row in range(rows):
        span = slice(*leaves.offsets[row : row + 2])
        np.testing.assert_allclose(leaves.logits[span], logits[row, leaves.labels[span]], atol=1e-5)
    np.testing.assert_allclose(leaves.values, [*values[:, 0], 0], atol=1e-5)


def test_a_recurrent_model_is_valid_and_both_of_its_heads_heed_the_order_of_moves():
    model = to_onnx(fold_norms(rough_weights(RECURRENT)))
    onnx.checker.check_model(model, full_check=True)
    features = np.repeat(sample_leaves(1).features, 3, axis=0)
    features[:, HISTORY_OFFSET:].view(np.uint16)[:, :2] = [[0, 0], [60, 900], [900, 60]]
    for answers in run_onnx(model, features):
        assert len(np.unique(answers[:, 0])) == 3


@pytest.mark.parametrize("network", [PLAIN, RECURRENT])
def test_weights_come_back_from_onnx_unchanged(network):
    folded = fold_norms(rough_weights(network))
    np.testing.assert_equal(from_onnx(to_onnx(folded)), without_training_heads(folded))


def test_the_stored_sample_still_loads():
    sample = (Path(__file__).parents[2] / "data/formats/model-1.onnx").read_bytes()
    assert from_onnx(sample)["stem/W"].shape == (3, 3, 62, 4)


def test_a_model_is_known_by_what_it_computes_and_not_by_the_names_of_its_nodes():
    folded = without_training_heads(fold_norms(rough_weights(RECURRENT)))
    model = onnx.load_model_from_string(to_onnx(folded))
    renamed = onnx.compose.add_prefix(
        model, "x", rename_inputs=False, rename_outputs=False, rename_initializers=False
    )
    assert renamed.graph.node[0].output != model.graph.node[0].output
    np.testing.assert_equal(from_onnx(renamed.SerializeToString()), folded)


def test_another_network_with_our_weight_names_is_refused():
    model = onnx.load_model_from_string(random_model(TINY, 0))
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Tanh"
    with pytest.raises(KifumillError, match="use ONNX Runtime"):
        from_onnx(model.SerializeToString())
