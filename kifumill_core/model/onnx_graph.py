"""Folded weights to and from one ONNX file with dlshogi's input and output names.

The trunk is only Conv, Add, Relu and GlobalAveragePool, which int8 tools can quantise. A recurrent
network has a third input, `history`, that dlshogi does not know.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.model.weights import Weights, count_blocks, reads_history
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_PLANES, HISTORY_PLIES, POLICY_LABELS
from kifumill_core.system.errors import KifumillError

PRODUCER = "kifumill"
ARCHITECTURE = 1
"""Stored as the ONNX model version. It changes when the layers do."""
_OPSET, _IR_VERSION = 17, 8
_POINTWISE = ("hand/W", "policy/W", "value/W", "/pool")
_LSTM = ("history/W", "history/R", "history/b")
_ONNX_GATES = [0, 3, 1, 2]
"""Where Chainer has ONNX's gates i, o, f, c."""


def to_onnx(folded: Weights) -> bytes:
    inputs = [_port("input1", BOARD_PLANES, 9, 9), _port("input2", HAND_PLANES, 9, 9)]
    if reads_history(folded):
        inputs.append(_port("history", HISTORY_PLIES, kind=TensorProto.INT32))
    graph = helper.make_graph(
        _Graph(folded, _history_units(folded)).nodes,
        PRODUCER,
        inputs,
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
    tensors = proto.graph.initializer
    plain = all(
        tensor.data_location == TensorProto.DEFAULT and tensor.data_type == TensorProto.FLOAT
        for tensor in tensors
    )
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors if plain}
    expected = _Graph(arrays, _history_units(arrays)).nodes
    used = {name for node in expected for name in node.input if "/" in name}
    if list(proto.graph.node) != expected or used != set(arrays):
        raise KifumillError(
            "Chainer runs only networks that this kifumill made: use ONNX Runtime for this model"
        )
    return {name: np.array(_our_order(name, array), order="C") for name, array in arrays.items()}


def _history_units(weights: Weights) -> int:
    return weights["history/moves"].shape[-1] if reads_history(weights) else 0


def _onnx_order(name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
    if name == "history/b":
        return array.reshape(2, 4, -1)[:, _ONNX_GATES].reshape(1, -1)
    if name in _LSTM:
        return array[_ONNX_GATES].reshape(1, -1, array.shape[-1])
    if name.endswith(_POINTWISE):
        array = array[None, None]
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array


def _our_order(name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
    if name == "history/b":
        return array.reshape(2, 4, -1)[:, np.argsort(_ONNX_GATES)].reshape(8, -1)
    if name in _LSTM:
        return array.reshape(4, -1, array.shape[-1])[np.argsort(_ONNX_GATES)]
    if array.ndim == 4:
        array = array.transpose(2, 3, 1, 0)
    return array[0, 0] if name.endswith(_POINTWISE) else array


def _port(name: str, *shape: int, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


class _Graph:
    """The nodes for a set of weight names. Each method returns the name of its output."""

    def __init__(self, names: Collection[str], history_units: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = names
        board = self._convolve("stem", "input1", 3)
        hand = self._pointwise("hand", "hand/W", "input2")
        trunk = self._relu(self._node("Add", "stem_sum", board, hand))
        for block in range(count_blocks(names)):
            trunk = self._block(f"block{block}", trunk)
        policy = self._node("Flatten", "policy_flat", self._pointwise("policy", "policy/W", trunk))
        value = self._node("Flatten", "value_flat", self._relu(self._convolve("value", trunk, 1)))
        hidden = self._dense("hidden", value)
        if history_units:
            state = self._history(history_units)
            policy = self._node("Gemm", "policy_history", state, "history/policy", policy)
            hidden = self._node("Gemm", "hidden_history", state, "history/value", hidden)
        self._node("Add", "output_policy", policy, "policy/b")
        self._node("Sigmoid", "output_value", self._dense("outcome", self._relu(hidden)))

    def _node(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _convolve(self, layer: str, source: str, size: int) -> str:
        inputs = source, f"{layer}/W", f"{layer}/b"
        return self._node("Conv", layer, *inputs, kernel_shape=[size] * 2, pads=[size // 2] * 4)

    def _pointwise(self, name: str, matrix: str, source: str) -> str:
        return self._node("Conv", name, source, matrix, kernel_shape=[1, 1], pads=[0] * 4)

    def _relu(self, source: str) -> str:
        return self._node("Relu", f"{source}_relu", source)

    def _dense(self, layer: str, source: str) -> str:
        return self._node("Gemm", layer, source, f"{layer}/W", f"{layer}/b")

    def _block(self, block: str, trunk: str) -> str:
        branch = self._convolve(f"{block}a", trunk, 3)
        if f"{block}a/pool" in self._names:
            mean = self._node("GlobalAveragePool", f"{block}_mean", trunk)
            bias = self._pointwise(f"{block}_pooled", f"{block}a/pool", mean)
            branch = self._node("Add", f"{block}_biased", branch, bias)
        branch = self._convolve(f"{block}b", self._relu(branch), 3)
        return self._relu(self._node("Add", f"{block}_sum", branch, trunk))

    def _history(self, units: int) -> str:
        """Moves come newest first, so the LSTM runs in reverse, from each row's length."""
        node = self._node
        first, second = (node("Constant", f"axis{axis}", value_ints=[axis]) for axis in (0, 1))
        one = node("Constant", "one", value=numpy_helper.from_array(np.array(1, np.int32)))
        played = node("Min", "history_played", "history", one)
        counts = node("ReduceSum", "history_counts", played, second)
        # Providers differ on an empty sequence, so one is read as a single move, then zeroed.
        lengths = node("Max", "history_lengths", node("Squeeze", "lengths", counts, second), one)
        by_time = node("Transpose", "history_by_time", "history", perm=[1, 0])
        moves = node("Gather", "history_moves", "history/moves", by_time)
        options: dict[str, Any] = {"direction": "reverse", "hidden_size": units}
        lstm = helper.make_node("LSTM", [moves, *_LSTM, lengths], ["", "states"], "lstm", **options)
        self.nodes.append(lstm)
        kept = node("Cast", "history_kept", node("Min", "any", counts, one), to=TensorProto.FLOAT)
        return node("Mul", "history_state", node("Squeeze", "state", "states", first), kept)
