"""Each operator against ONNX Runtime, gradients, and the choice of a fused convolution."""

import numpy as np
import onnxruntime
import pytest

pytest.importorskip("torch")

import torch
from onnx import helper, numpy_helper

from kifumill_core.network.onnx import program
from kifumill_core.network.onnx.intake import OUTPUTS, parse_model
from kifumill_core.network.onnx.program import read_program
from kifumill_core.network.torch import convolution as torch_convolution
from kifumill_core.network.torch import operators as torch_operators
from kifumill_core.network.torch.convolution import Convolver, by_cudnn, by_cudnn_on_zeros, plain
from kifumill_core.network.torch.graph import TorchGraph
from kifumill_core.system.errors import KifumillError
from tests.torch_models import exported_model

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


X = floats(2, 4, 3, 5)
LSTM = floats(4, 3, 2), floats(2, 20, 2), floats(2, 20, 5), floats(2, 40), np.int32([4, 1, 2])
PLAIN = "Erf Exp GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity Mish Neg Relu Shape"
MASK = floats(3, 5) > 0
HEADS = floats(2, 4, 3, 6), floats(2, 2, 5, 6), floats(2, 2, 5, 6)
POOL = {"kernel_shape": [3, 2], "pads": [1, 1, 1, 1], "strides": [1, 2]}
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
CASES = [
    *(
        (op, [X], {})
        for op in ("Abs", "Cos", "Floor", "Gelu", "IsNaN", "Reciprocal", "Selu", "Sin")
    ),
    *((op, [X.round(), floats(5).round()], {}) for op in [*COMPARISONS.split(), "PRelu", "Sum"]),
    *((op, [MASK, MASK[0]], {}) for op in ("And", "Or")),
    ("Attention", [*HEADS, floats(4, 3, 5)], {"opset": 23}),
    ("Attention", [*HEADS, MASK | (np.arange(5) == 0)], {"scale": 0.7, "opset": 23}),
    ("Attention", list(floats(3, 2, 5, 8)), {"q_num_heads": 2, "kv_num_heads": 2, "opset": 23}),
    ("AveragePool", [X], POOL),
    ("AveragePool", [X], {**POOL, "count_include_pad": 1}),
    ("CastLike", [[1, 2], X], {}),
    ("Einsum", [X, X], {"equation": "bhid,bhjd->bhij"}),
    ("Elu", [X], {"alpha": 0.5}),
    ("GatherElements", [X[0, 0], [[0, -1], [4, 2], [1, 1]]], {"axis": 1}),
    ("GatherND", [X, [[[1, -1]], [[0, 2]]]], {}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("GroupNormalization", [X, *floats(2, 4)], {"num_groups": 2, "opset": 21}),
    ("InstanceNormalization", [X, *floats(2, 4)], {"epsilon": 0.1}),
    ("LayerNormalization", [X, *floats(2, 3, 5)], {"axis": 2, "epsilon": 0.1}),
    ("LayerNormalization", [X, floats(5)], {"axis": 2}),
    ("Log", [abs(X)], {}),
    ("LogSoftmax", [X], {"opset": 11}),
    ("MaxPool", [X], POOL),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("Mod", [[7, -7], [3, 3]], {}),
    ("Mod", [X, np.float32(0.3)], {"fmod": 1}),
    ("Not", [MASK], {}),
    ("Pad", [X, [0, 1, 0, 2, 0, 0, -1, 1], np.float32(3)], {}),
    ("Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "mode": "edge", "opset": 9}),
    *(("Pad", [X, [2, 1], None, [-1]], {"mode": mode}) for mode in ("reflect", "wrap")),
    ("RMSNormalization", [X, floats(5)], {"epsilon": 0.1, "opset": 23}),
    ("Range", [9, 2, -3], {}),
    ("Range", list(np.float32([0, 2, 0.5])), {}),
    ("ReduceL2", [X, [-1]], {}),
    ("ReduceMin", [X, [1]], {}),
    ("Tile", [X, [1, 2, 1, 3]], {}),
    ("Where", [MASK, X, np.float32(-9)], {}),
    *((op, [X], {}) for op in [*PLAIN.split(), "Sigmoid", "Softplus", "Tanh", "Transpose"]),
    *((op, [X, floats(4, 1, 1)], {}) for op in ("Add", "Sub", "Mul", "Div", "Min", "Max")),
    ("BatchNormalization", [X, *floats(3, 4), abs(floats(4))], {"epsilon": 0.1}),
    ("Cast", [3 * X], {"to": 6}),
    ("Clip", [X, None, np.float32(0.5)], {}),
    ("Clip", [X], {"min": -0.5, "opset": 9}),
    ("Concat", [X, X[:, :1]], {"axis": 1}),
    ("ConstantOfShape", [[2, 3]], {"value": numpy_helper.from_array(np.int64([7]))}),
    ("Conv", [X, floats(6, 2, 2, 3), floats(6)], {"group": 2, "pads": [0, 2, 1, 0]}),
    ("Conv", [X, floats(6, 4, 2, 2)], {"strides": [1, 2], "dilations": [2, 1]}),
    ("Div", [[7, -7], [2, 2]], {}),
    ("Dropout", [X], {}),
    ("Expand", [floats(3, 1), [2, 1, 4]], {}),
    ("Flatten", [X], {"axis": -1}),
    ("Gather", [X, [[0, -1], [2, 1]]], {"axis": -2}),
    ("Gather", [[5, 6, 7], 1], {}),
    ("Gemm", [floats(3, 2), floats(4, 3), floats(4)], {"transA": 1, "transB": 1, "beta": 0.5}),
    ("Gemm", [floats(2, 3), floats(3, 4)], {"alpha": 2.0}),
    ("LSTM", [*LSTM, *floats(2, 2, 3, 5)], {"direction": "bidirectional", "hidden_size": 5}),
    ("LeakyRelu", [X], {"alpha": 0.3}),
    ("MatMul", [X, floats(5, 2)], {}),
    ("Pow", [X, np.float32(2)], {}),
    ("ReduceMax", [X], {"keepdims": 0}),
    ("ReduceMean", [X, [-1, -2]], {}),
    ("ReduceMean", [X], {"axes": [1], "opset": 13}),
    ("ReduceSum", [np.int32([[1, 2], [3, 4]]), [1]], {}),
    ("Reshape", [X, [0, -1, 5]], {}),
    ("Slice", [X, [1, -1], [99, -99], [1, 3], [2, -2]], {}),
    ("Slice", [X], {"starts": [1], "ends": [2], "opset": 9}),
    ("Softmax", [X], {"axis": 1}),
    ("Softmax", [X], {"opset": 11}),
    ("Split", [X, [1, 3]], {"axis": 1}),
    ("Split", [X], {"axis": 3, "num_outputs": 2}),
    ("Sqrt", [abs(X)], {}),
    ("Squeeze", [floats(1, 3, 1), [-1]], {}),
    ("Swish", [X], {"opset": 24}),
    ("Unsqueeze", [X], {"axes": [0, 5], "opset": 11}),
]


def one_operator(op, inputs, attributes):
    """A model whose two outputs are the operator's first and last, of constants."""
    attributes = dict(attributes)
    opsets = [helper.make_opsetid("", attributes.pop("opset", 20))]
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    made = ["first", "last"] if op in ("LSTM", "Split") else ["first"]
    nodes = [helper.make_node(op, names, made, **attributes)]
    for source, output in zip((made[0], made[-1]), OUTPUTS, strict=True):
        nodes.append(helper.make_node("Identity", [source], [output]))
    pairs = zip(inputs, names, strict=True)
    constants = [numpy_helper.from_array(np.asarray(array), name) for array, name in pairs if name]
    outputs = list(map(helper.make_empty_tensor_value_info, OUTPUTS))
    graph = helper.make_graph(nodes, op, [], outputs, constants)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def as_graph(model):
    steps, arrays = read_program(model)
    constants = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    return TorchGraph(steps, constants), constants


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_operator_agrees_with_onnx_runtime(case):
    model = one_operator(*case)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    for found, expected in zip(as_graph(model)[0]({}), wanted, strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-5, strict=True)


def test_every_operator_that_a_model_may_use_is_there_and_is_tested():
    ours = {"Chance", "FusedAttention", "Logit", "UnitRms"}
    assert torch_operators.OPERATORS.keys() - ours == program.OPERATORS
    assert {op for op, _, _ in CASES} >= program.OPERATORS


def test_an_option_that_would_change_the_answer_is_refused():
    with pytest.raises(KifumillError, match="lacks Conv's option auto_pad"):
        read_program(one_operator("Conv", [X, floats(1, 4, 3, 3)], {"auto_pad": "SAME_UPPER"}))


def test_gradients_reach_every_weight_of_a_graph_that_is_not_fused():
    graph, constants = as_graph(parse_model(exported_model("senet", fold=False))[0])
    learned = [
        tensor.requires_grad_()
        for name, tensor in constants.items()
        if tensor.is_floating_point() and "running" not in name
    ]
    policy, value = graph({"input1": torch.rand(8, 62, 9, 9), "input2": torch.rand(8, 57, 9, 9)})
    (policy.square().mean() + value.mean()).backward()
    assert len(learned) > 20 and all(tensor.grad.abs().max() > 0 for tensor in learned)


@pytest.fixture
def cudnn(monkeypatch):
    """PyTorch's two fused calls. The first adds 0 times whatever its last result was left as."""
    memory = []

    def with_skip(x, kernel, skip, weight, bias, *geometry):
        assert skip.is_contiguous(memory_format=torch.channels_last)
        y = torch.nn.functional.conv2d(x, kernel, bias, *geometry)
        assert skip.shape == y.shape
        return (y + weight * skip).relu()

    def without(x, kernel, bias, *geometry):
        y = torch.nn.functional.conv2d(x, kernel, bias, *geometry)
        memory.append((y + 0 * memory[-1] if memory else y).relu())
        return memory[-1]

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_skip)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", without)


@pytest.mark.parametrize(
    ("skip", "ways", "chosen"),
    [
        (torch.randn(2, 8, 1, 1), (by_cudnn, by_cudnn_on_zeros), by_cudnn),
        (None, (by_cudnn, by_cudnn_on_zeros), by_cudnn_on_zeros),
        (None, (by_cudnn,), plain),
    ],
)
def test_a_fused_convolution_is_used_only_if_it_is_right_on_dirty_memory(cudnn, skip, ways, chosen):
    operands = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3), torch.randn(8), skip
    geometry = {"strides": [1, 1], "padding": [1, 1], "dilations": [1, 1]}
    convolver = Convolver(ways)
    found = convolver(*operands, **geometry, channels=8, relu=True)
    assert list(convolver.chosen.values()) == [chosen]
    wanted = torch_convolution.plain(*operands, tuple(geometry.values()), relu=True)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
