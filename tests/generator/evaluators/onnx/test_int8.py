import tempfile

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

from generator.evaluators.accuracy import answer, drift
from generator.evaluators.onnx.int8 import quantise
from generator.evaluators.onnx.stem import STEM, split_stem
from generator.evaluators.registry import open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.feeding import input_batches, plane_feeder
from kifumill_core.network.onnx.intake import admit_model, new_session, parse_model
from kifumill_core.shogi.leaves import FEATURE_BYTES
from kifumill_core.shogi.playouts import sample_leaves
from tests.models import edit_weight, foreign_model, plain_answers


def in_int8(model):
    settings = EvaluatorSettings(precision="int8", max_policy_kl=10, max_value_error=1)
    return open_evaluator(model.SerializeToString(), settings, -1, 16)


def int8_drift(model):
    evaluator = in_int8(model)
    assert evaluator.precision == "int8"
    leaves = sample_leaves(30, seed=5)
    return drift(plain_answers(model, leaves), answer(evaluator, leaves))


@pytest.mark.parametrize("hand_planes", [57, 119])
def test_the_stem_equals_the_convolutions_that_it_replaces(hand_planes):
    model, spec = parse_model(foreign_model(hand_planes=hand_planes).SerializeToString())
    stem, body = split_stem(model, spec)
    bits = np.random.default_rng(0).random((6, 64, 88)) < 0.3
    bits[:, :62, 81:] = False
    features = np.packbits(bits.reshape(6, -1), axis=1, bitorder="little")
    features = np.pad(features, ((0, 0), (0, FEATURE_BYTES - features.shape[1])))
    joint = body.graph.node[0].output[0]
    model.graph.output.append(ValueInfoProto(name=joint))
    (wanted,) = new_session(model).run([joint], plane_feeder(spec, 6)(features))
    sums = stem.feeder(spec, 8)(features)[STEM]
    np.testing.assert_allclose(sums.transpose(0, 3, 1, 2), wanted, atol=1e-4)


def test_a_stem_of_another_kind_is_left_to_the_runtime():
    model = foreign_model()
    del model.graph.node[0].attribute[:]
    dilated = {"dilations": [2, 2], "pads": [2] * 4}
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in dilated.items())
    assert split_stem(*parse_model(model.SerializeToString())) is None
    assert int8_drift(model).policy_kl < 0.003


def test_the_trunk_is_in_integers_and_the_heads_are_not():
    model, spec = parse_model(foreign_model().SerializeToString())
    stem, body = split_stem(model, spec)
    integers = quantise(body, input_batches(spec, sample_leaves(8).features, stem.feeder))
    kinds = [node.op_type for node in integers.graph.node]
    trunk = ["QuantizeLinear", "QLinearConv", "QLinearConv", "QLinearAdd", "DequantizeLinear"]
    assert kinds[3:8] == trunk and kinds.count("Conv") == 2


def test_global_pooling_stays_in_integers():
    checked = admit_model(random_model(NetworkSettings(channels=8, global_pooling=True), seed=0))
    integers = quantise(checked.proto, input_batches(checked.spec, sample_leaves(8).features))
    kinds = [node.op_type for node in integers.graph.node]
    assert "QLinearGlobalAveragePool" in kinds and kinds.count("DequantizeLinear") == 1


def test_full_activations_times_full_weights_do_not_saturate():
    """With weights of 127, AVX2 would clip every pair of these products to about half."""
    ports = [helper.make_tensor_value_info(name, 1, [1, 16, 9, 9]) for name in "xy"]
    filters = numpy_helper.from_array(np.ones((16, 16, 3, 3), np.float32), "w")
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    graph = helper.make_graph([node], "ones", ports[:1], ports[1:], [filters])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    ones = {"x": np.ones((1, 16, 9, 9), np.float32)}
    session = onnxruntime.InferenceSession(quantise(model, iter([ones])).SerializeToString())
    assert session.run(None, ones)[0][0, 0, 4, 4] == pytest.approx(144, rel=0.01)


def test_a_channel_whose_weights_have_died_keeps_its_bias():
    model = edit_weight(foreign_model(), 10, lambda filters: filters * 1e-12)
    edit_weight(model, 11, lambda bias: bias + 2)
    assert int8_drift(model).policy_kl < 0.003


def test_a_relu_stays_if_its_input_is_read_elsewhere_too():
    model = foreign_model()
    first, relu, _, join = model.graph.node[7:11]
    assert (first.op_type, relu.op_type, join.op_type) == ("Conv", "Relu", "Add")
    join.input[1] = first.output[0]
    assert int8_drift(model).policy_kl < 0.005


@pytest.mark.parametrize("opset", [9, 10, 17])
def test_quantising_says_nothing_and_leaves_nothing(opset, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO")
    assert in_int8(foreign_model(opset=opset)).precision == "int8"
    assert [each for each in caplog.records if each.name == "root"] == []
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_with_no_room_for_scratch_files_a_model_runs_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert "runs in fp32, not int8: ONNX Runtime could not" in in_int8(foreign_model()).fallback


def test_activations_other_than_relu_stay_in_float():
    model = foreign_model()
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Relu", "Elu")
    assert int8_drift(model).policy_kl < 0.005
