"""At every low precision, a chance near 1 or 0 still gives its score."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from generator.evaluators.accuracy import answer
from generator.evaluators.back_end import Order
from generator.evaluators.chainer import ChainerModel
from generator.evaluators.onnx.bound import BoundEvaluator
from generator.evaluators.onnx.providers import CPU, device_session
from generator.evaluators.registry import open_evaluator
from generator.evaluators.table import BACK_ENDS
from generator.evaluators.torch.plan import convert_for_torch
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.formats.scores import SCALE, to_scores
from kifumill_core.jit.wide import has_pair_products
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.onnx.intake import admit_model
from kifumill_core.network.weights import fold_norms
from kifumill_core.shogi.playouts import sample_leaves
from tests.learning import needs_torch
from tests.models import edit_weight, foreign_model

SCORES = 4500, 4900, 5000, -5000
ROWS = 2
ENDINGS = {
    "none": [],
    "identity": [("Identity", [], {})],
    "reshaped": [("Reshape", ["flat"], {}), ("Unsqueeze", ["second"], {}), ("Flatten", [], {})],
    "cast": [("Cast", [], {"to": TensorProto.FLOAT}), ("Dropout", [], {})],
}


def foreign(score, ending=()):
    """It gives every position this score, and has these nodes after its sigmoid."""
    model = edit_weight(foreign_model(), -2, np.zeros_like)
    graph = edit_weight(model, -1, lambda bias: np.full_like(bias, score / SCALE)).graph
    for index, (operator, constants, attributes) in enumerate(ending):
        graph.node[-1].output[0] = made = f"ending{index}"
        node = helper.make_node(operator, [made, *constants], ["output_value"], **attributes)
        graph.node.append(node)
    for name, number in (("flat", -1), ("second", 1)):
        graph.initializer.append(numpy_helper.from_array(np.array([number]), name))
    return admit_model(model.SerializeToString())


def ours(score):
    weights = fold_norms(random_weights(NetworkSettings(blocks=1, channels=32), 0))
    weights["outcome/W"][:], weights["outcome/b"][:] = 0, score / SCALE
    return weights


def converted_for_gpu(model, backend, precision):
    settings = EvaluatorSettings(backend=backend, precision=precision)
    form = BACK_ENDS[backend].prepare(Order(settings, 0, ROWS, None, []), model)
    return onnx.load_from_string(form if isinstance(form, bytes) else form.model)


def bound(graph):
    return BoundEvaluator(lambda: device_session(graph, [(CPU, {})]), -1, "")


def assert_gives(evaluator, score):
    scores = to_scores(answer(evaluator, sample_leaves(ROWS)).values)
    assert np.abs(scores - score).max() <= 3  # the logit's own rounding


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_onnx_runtime_takes_the_sigmoid_off_the_device(backend, ending):
    for score in SCORES:
        model = foreign(score, ENDINGS[ending])
        graph = converted_for_gpu(model, backend, "fp16")
        assert_gives(bound(graph), score)
        assert "Sigmoid" not in {node.op_type for node in graph.graph.node}


def test_a_value_that_is_not_a_plain_sigmoid_is_left_as_it_is():
    model = foreign(0, [("Sqrt", [], {})])
    evaluator = bound(converted_for_gpu(model, "onnxruntime", "fp32"))
    assert answer(evaluator, sample_leaves(ROWS)).values == pytest.approx(0.5**0.5)


@needs_torch
@pytest.mark.parametrize("ending", ENDINGS)
def test_pytorch_in_fp16(ending):
    from generator.evaluators.torch.evaluator import open_with_torch

    for score in SCORES:
        model = foreign(score, ENDINGS[ending])
        plan, weights = convert_for_torch(model.proto, model.spec, "fp16")
        assert_gives(
            open_with_torch(plan, weights, EvaluatorSettings(precision="fp16"), -1, ROWS), score
        )


@pytest.mark.parametrize("score", SCORES)
def test_chainer_in_fp16(score):
    assert_gives(ChainerModel(ours(score), ChainerDevice(precision="fp16")), score)


@pytest.mark.parametrize("precision", ["int8", *["int16"] * has_pair_products()])
def test_the_cpu_in_integers(precision):
    for score in SCORES:
        settings = EvaluatorSettings(precision=precision)
        evaluator = open_evaluator(to_onnx(ours(score)), settings, -1, ROWS)
        assert evaluator.description.endswith(precision)
        assert_gives(evaluator, score)
