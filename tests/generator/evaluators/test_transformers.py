"""Other programs' attention networks: on each evaluator, and as weights to go on training."""

import functools
from collections import Counter

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")

import torch
from onnx import helper
from torch.utils._python_dispatch import TorchDispatchMode

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.host import Buffers
from generator.evaluators.onnx.back_ends import _to_fp16
from generator.evaluators.registry import open_evaluator
from generator.evaluators.torch.network import TorchNetwork
from generator.evaluators.torch.plan import Plan, convert_for_torch
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.attention import with_attention
from kifumill_core.network.onnx.foreign import foreign_program, split_weights
from kifumill_core.network.onnx.intake import OUTPUTS, parse_model
from kifumill_core.network.onnx.program import Program, Step, read_program
from kifumill_core.network.torch.convolution import Convolver
from kifumill_core.network.torch.graph import TorchGraph
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.messages import decode_message, encode_message
from tests.models import foreign_model, plain_answers
from tests.torch_models import exported_model

transformer = functools.cache(functools.partial(exported_model, "transformer"))


@pytest.fixture
def leaves():
    return trial_leaves((), 9, seed=9)


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"opset": 14}, {"opset": 20, "fold": False}])
def test_pytorch_agrees_with_onnx_runtime_and_each_attention_is_one_call(form, leaves):
    model = transformer(**form)
    evaluator = open_evaluator(model, EvaluatorSettings(backend="torch"), -1, 16)
    with torch.profiler.profile() as profile:
        found = answer(evaluator, leaves)
    calls = Counter(event.name for event in profile.events())
    assert (calls["aten::scaled_dot_product_attention"], calls["aten::softmax"]) == (3, 0)
    wanted = plain_answers(model, leaves)
    assert wanted.logits.std() > 0.1 and drift(wanted, found).largest < 1e-4


def test_onnx_runtime_takes_it_by_default_and_in_the_fp16_of_a_gpu(leaves):
    wanted, settings = plain_answers(transformer(), leaves), EvaluatorSettings()
    evaluator = open_evaluator(transformer(), settings, -1, 16)
    assert drift(wanted, answer(evaluator, leaves)).is_within(settings)
    halved = _to_fp16(parse_model(transformer())[0])
    assert 0 < drift(wanted, plain_answers(halved, leaves)).largest < 0.03


class Crossings(TorchDispatchMode):
    """Notes the calls that mix the host's tensors with the device's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, call, types, arguments=(), options=None):
        result = call(*arguments, **options or {})
        operands = torch.utils._pytree.tree_leaves([arguments, result])
        if len({each.device for each in operands if torch.is_tensor(each)}) > 1:
            self.calls.append(call)
        return result


def test_once_it_is_warm_a_pass_in_fp16_neither_uploads_nor_reads_back():
    """The device `meta` stands for a GPU. It holds no numbers, so to read one back is an error."""
    plan, flat = convert_for_torch(*parse_model(transformer(opset=20, fold=False)), "fp16")
    plan = decode_message(encode_message(plan), Plan)
    graph = TorchNetwork(plan, torch.from_numpy(flat).to("meta"), Convolver())._graph
    inputs = {
        name: torch.empty(4, planes, 9, 9, dtype=torch.half, device="meta")
        for name, planes in zip(("input1", "input2"), plan.planes, strict=True)
    }
    with Crossings() as first:
        graph(inputs)
    with Crossings() as second:
        policy, _ = graph(inputs)
    assert first.calls and not second.calls and policy.dtype == torch.half


def test_fp16_stays_close(leaves):
    plan, flat = convert_for_torch(*parse_model(transformer()), "fp16")
    buffers = Buffers(9, np.zeros, False)
    buffers.put_questions(leaves, 0, 9)
    TorchNetwork(plan, torch.from_numpy(flat), Convolver()).run(buffers, 9)
    np.testing.assert_allclose(
        buffers.values, plain_answers(transformer(), leaves).values, atol=3e-3
    )


def test_a_shape_that_depends_on_the_position_is_refused():
    model = foreign_model()
    last = model.graph.node.pop()
    model.graph.node.extend(
        [
            helper.make_node("ReduceMax", ["input1"], ["top"], keepdims=0),
            helper.make_node("Cast", ["top"], ["count"], to=onnx.TensorProto.INT64),
            helper.make_node("Expand", [last.input[0], "count"], [OUTPUTS[1]]),
        ]
    )
    with pytest.raises(KifumillError, match="lacks shapes that depend on the position"):
        read_program(model)


def both_ways(steps, constants, **inputs):
    """A program's result as it is written and as it is rewritten, and the rewritten operators."""
    plain = Program([*steps, Step("Identity", OUTPUTS[:1], OUTPUTS[1:])], constants)
    fused, tensors = with_attention(plain), {k: torch.tensor(v) for k, v in constants.items()}
    results = [TorchGraph(each.steps, tensors)(inputs)[0] for each in (plain, fused)]
    return *results, [step.op for step in fused.steps[:-1]]


@pytest.mark.parametrize(
    ("axis", "keys", "bias"),
    [
        (-1, (2, 4, 3), (3,)),
        (1, (2, 4, 3), (3, 3)),
        (2, (4, 3), (3, 1)),
        (-1, (2, 4, 3), (5, 1, 3, 3)),
    ],
)
def test_an_attention_of_any_shapes_keeps_its_answers(axis, keys, bias):
    steps = [
        Step("MatMul", ["q", "k"], ["raw"]),
        Step("Div", ["raw", "two"], ["scaled"]),
        Step("Add", ["bias", "scaled"], ["scores"]),
        Step("Softmax", ["scores"], ["weights"], {"axis": axis}),
        Step("MatMul", ["weights", "v"], OUTPUTS[:1]),
    ]
    shapes = {"q": (2, 3, 4), "k": keys, "v": (2, 3, 4), "bias": bias}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    plain, fused, ops = both_ways(steps, {"two": np.array(2, np.float32)}, **inputs)
    torch.testing.assert_close(fused, plain)
    assert ops == ["Div", "FusedAttention"]


def test_a_norm_that_is_spelled_out_does_not_overflow_to_zero_in_fp16():
    steps = [
        Step("Mul", ["x", "x"], ["square"]),
        Step("ReduceMean", ["square"], ["mean"], {"axes": [0]}),
        Step("Add", ["mean", "epsilon"], ["sum"]),
        Step("Sqrt", ["sum"], ["root"]),
        Step("Reciprocal", ["root"], ["factor"]),
        Step("Mul", ["x", "factor"], OUTPUTS[:1]),
    ]
    x = torch.tensor([[300.0], [-300.0]]).half()
    plain, fused, _ = both_ways(steps, {"epsilon": np.array(1e-6, np.float16)}, x=x)
    assert plain.tolist() == [[0], [0]] and fused.tolist() == [[1], [-1]]


def test_just_the_modules_parameters_learn_and_its_masks_and_scales_do_not():
    model, _ = parse_model(transformer(opset=20, fold=False))
    weights = split_weights(model)
    shapes = Counter((name.split("/")[1], array.shape) for name, array in weights.items())
    assert sum(shapes.values()) == 15 and not any(shape == (81, 81) for _, shape in shapes)
    assert shapes["W", (12, 8)] == 2  # which are joined before they are used
    assert shapes["b", (2, 81)] == shapes["gamma", (4,)] == shapes["gamma", (8,)] == 1
    program = foreign_program(model.SerializeToString(), weights, training=True)
    assert Counter(step.op for step in program.steps)["FusedAttention"] == 3
