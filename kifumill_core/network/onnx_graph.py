"""Folded weights to and from one ONNX file with dlshogi's input and output names.

The trunk is only Conv, Add and Relu, which every provider fuses and int8 tools can quantise.
"""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.errors import KifumillError
from kifumill_core.leaves import BOARD_PLANES, HAND_PLANES, POLICY_LABELS
from kifumill_core.network.weights import Weights, count_blocks

PRODUCER = "kifumill"
ARCHITECTURE = 1
"""Stored as the ONNX model version. It changes when the layers do."""
_OPSET, _IR_VERSION = 17, 8
_POINTWISE = ("hand/W", "policy/W", "value/W")


def to_onnx(folded: Weights) -> bytes:
    graph = helper.make_graph(
        _nodes(count_blocks(folded)),
        PRODUCER,
        [_port("input1", BOARD_PLANES, 9, 9), _port("input2", HAND_PLANES, 9, 9)],
        [_port("output_policy", POLICY_LABELS), _port("output_value", 1)],
        [numpy_helper.from_array(_onnx_order(name, folded[name]), name) for name in sorted(folded)],
    )
    model = helper.make_model(
        graph,
        producer_name=PRODUCER,
        model_version=ARCHITECTURE,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    return model.SerializeToString()


def from_onnx(model: bytes) -> Weights:
    """The folded weights of a model that `to_onnx` wrote."""
    try:
        proto = onnx.load_model_from_string(model)
    except DecodeError:
        raise KifumillError("the model is not an ONNX file: export it again") from None
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    expected = _nodes(count_blocks(tensors))
    inputs = {name for node in expected for name in node.input if "/" in name}
    plain = all(
        tensor.data_location == TensorProto.DEFAULT and tensor.data_type == TensorProto.FLOAT
        for tensor in tensors.values()
    )
    if list(proto.graph.node) != expected or inputs != set(tensors) or not plain:
        raise KifumillError(
            "Chainer runs only networks that this kifumill made: use ONNX Runtime for this model"
        )
    return {name: _our_order(name, numpy_helper.to_array(tensors[name])) for name in tensors}


def _onnx_order(name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
    if name in _POINTWISE:
        array = array[None, None]
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array


def _our_order(name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
    if array.ndim == 4:
        array = array.transpose(2, 3, 1, 0)
    return np.array(array[0, 0] if name in _POINTWISE else array, order="C")


def _port(name: str, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])


def _nodes(blocks: int) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def node(kind: str, name: str, *inputs: str, **attributes: list[int]) -> str:
        nodes.append(helper.make_node(kind, inputs, [name], name, None, None, None, **attributes))
        return name

    def convolve(layer: str, source: str, size: int, biased: bool = True) -> str:
        weights = [f"{layer}/W", f"{layer}/b"] if biased else [f"{layer}/W"]
        return node("Conv", layer, source, *weights, kernel_shape=[size] * 2, pads=[size // 2] * 4)

    def relu(source: str) -> str:
        return node("Relu", f"{source}_relu", source)

    def dense(layer: str, source: str) -> str:
        return node("Gemm", layer, source, f"{layer}/W", f"{layer}/b")

    board, hand = convolve("stem", "input1", 3), convolve("hand", "input2", 1, biased=False)
    trunk = relu(node("Add", "stem_sum", board, hand))
    for block in range(blocks):
        branch = convolve(f"block{block}b", relu(convolve(f"block{block}a", trunk, 3)), 3)
        trunk = relu(node("Add", f"block{block}_sum", branch, trunk))
    policy = node("Flatten", "policy_flat", convolve("policy", trunk, 1, biased=False))
    node("Add", "output_policy", policy, "policy/b")
    value = node("Flatten", "value_flat", relu(convolve("value", trunk, 1)))
    node("Sigmoid", "output_value", dense("outcome", relu(dense("hidden", value))))
    return nodes
