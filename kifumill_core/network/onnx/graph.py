"""Folded weights to and from one ONNX file with dlshogi's input and output names.

A residual trunk is only Conv, Add, Relu and GlobalAveragePool, which int8 tools can quantise.
Attention is MatMul, Add, Softmax and MatMul, the form that runtimes look for to fuse. A recurrent
network has a third input, `history`, that dlshogi does not know.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.network.description import Network, network_of
from kifumill_core.network.layers import (
    BOARD,
    HEAD_CHANNELS,
    HEAD_PARTS,
    OFFSET_BETWEEN,
    SQUARES,
    Attention,
    Convolution,
    Dense,
    Layer,
    Means,
    Planes,
    SigmoidLoss,
    SquareBias,
)
from kifumill_core.network.weights import ONNX_GATES, Weights, without_training_heads
from kifumill_core.shogi.leaves import BOARD_PLANES, HISTORY_PLIES
from kifumill_core.system.errors import KifumillError

PRODUCER = "kifumill"
ARCHITECTURE = 1
"""Stored as the ONNX model version. It changes when the layers do."""
_OPSET, _IR_VERSION = 17, 8
_LSTM = ("history/W", "history/R", "history/b")


class ForeignModelError(KifumillError):
    """A model whose graph is not that of our network."""


def to_onnx(folded: Weights) -> bytes:
    """A model file, from the result of `fold_norms`. Equal weights give equal bytes."""
    folded = without_training_heads(folded)
    graph = _Graph(network_of(folded))
    model = helper.make_model(
        helper.make_graph(graph.nodes, PRODUCER, graph.inputs, graph.outputs),
        producer_name=PRODUCER,
        model_version=ARCHITECTURE,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    for name in sorted(folded):  # only now, since each of those helpers copies all that it gets
        tensor = numpy_helper.from_array(graph.onnx_order(name, folded[name]), name)
        model.graph.initializer.append(tensor)
    return model.SerializeToString()


def is_exported_here(model: bytes) -> bool:
    """Whether a file begins as those of `to_onnx` do. Only `from_onnx` can be sure of the rest."""
    header = onnx.ModelProto(ir_version=_IR_VERSION, producer_name=PRODUCER)
    return model.startswith(header.SerializeToString())


def from_onnx(model: bytes) -> Weights:
    """The folded weights of a model that `to_onnx` wrote. Any other is a ForeignModelError."""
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
    graph = _Graph(network_of(arrays)) if {"stem/W", "hand/W", "block0a/W"} <= set(arrays) else None
    if graph is None or not graph.matches(proto.graph):
        raise ForeignModelError(
            "this back end runs only networks that this kifumill made: use ONNX Runtime"
        )
    return {name: np.array(graph.our_order(name, each), order="C") for name, each in arrays.items()}


def normed_tensor(layer: Convolution) -> str:
    """The tensor of our graph that a convolution's batch norm has been folded into."""
    return f"{layer.name}_biased" if layer.side else layer.name


def _port(name: str, *shape: int, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def _number_tensors(nodes: Sequence[onnx.NodeProto], numbers: dict[object, int]) -> dict[str, int]:
    """Tensors that are computed alike get the same number, whatever their names and order."""
    tensors: dict[str, int] = {}
    for node in nodes:
        operands = tuple(tensors.get(name, name) for name in node.input)
        options = tuple(each.SerializeToString() for each in node.attribute)
        for index, name in enumerate(node.output):
            recipe = node.domain, node.op_type, operands, options, index
            tensors[name] = numbers.setdefault(recipe, len(numbers))
    return tensors


class _Graph:
    """The nodes of a network. Each private method returns the name of the tensor that it makes."""

    def __init__(self, network: Network) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs = [_port(BOARD, BOARD_PLANES, 9, 9), _port("input2", network.hand_planes, 9, 9)]
        self.outputs: list[onnx.ValueInfoProto] = []
        self._network, self._made = network, {BOARD: BOARD}
        self._pointwise: set[str] = set()
        """The matrices that ONNX holds as 1x1 kernels."""
        self._turned: dict[str, tuple[int, ...]] = {}
        """Those that it holds transposed, with their shapes there."""
        if network.history_units:
            self.inputs.append(_port("history", HISTORY_PLIES, kind=TensorProto.INT32))
        heads = {last: head for head, last in network.outputs}
        for layer in network.layers:
            self._made[layer.name] = made = self._layer(layer)
            if head := heads.get(layer.name):
                output = f"output_{head.name}"
                if isinstance(head.loss, SigmoidLoss):
                    self._node("Sigmoid", output, made)
                else:
                    self._made[layer.name] = self.nodes[-1].output[0] = output
                self.outputs.append(_port(output, layer.outputs))

    def matches(self, other: onnx.GraphProto) -> bool:
        """Whether another graph has just our weights, and computes our outputs as we do."""
        numbers: dict[object, int] = {}
        ours, theirs = (_number_tensors(nodes, numbers) for nodes in (self.nodes, other.node))
        weights = {name for node in self.nodes for name in node.input if "/" in name}
        return weights == {tensor.name for tensor in other.initializer} and all(
            name in ours and ours[name] == theirs.get(name)
            for name in (port.name for port in other.output)
        )

    def onnx_order(self, name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
        if name == "history/b":
            return array.reshape(2, 4, -1)[:, ONNX_GATES].reshape(1, -1)
        if name in _LSTM:
            return array[ONNX_GATES].reshape(1, -1, array.shape[-1])
        if name in self._turned:
            return array.T.reshape(self._turned[name])
        if name in self._pointwise:
            array = array[None, None]
        return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array

    def our_order(self, name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
        if name == "history/b":
            return array.reshape(2, 4, -1)[:, np.argsort(ONNX_GATES)].reshape(8, -1)
        if name in _LSTM:
            return array.reshape(4, -1, array.shape[-1])[np.argsort(ONNX_GATES)]
        if name in self._turned:
            return array.reshape(len(array), -1).T
        if array.ndim == 4:
            array = array.transpose(2, 3, 1, 0)
        return array[0, 0] if name in self._pointwise else array

    def _layer(self, layer: Layer) -> str:
        name, source = layer.name, self._made[layer.source]
        kernel, bias = f"{name}/W", f"{name}/b"
        match layer:
            case Convolution():
                board = self._with_side(
                    layer, self._convolve(name, layer.size, source, kernel, bias)
                )
                if layer.skip:
                    board = self._node("Add", f"{name}_sum", board, self._made[layer.skip])
                return self._node("Relu", f"{name}_relu", board) if layer.relu else board
            case SquareBias():
                self._turned[kernel] = layer.outputs, 9, 9
                return self._node("Add", name, source, kernel)
            case Attention():
                self._turned[bias] = layer.heads, -1
                return self._attention(layer, source, bias)
            case Means():
                return self._node(
                    "Flatten", f"{name}_flat", self._node("GlobalAveragePool", name, source)
                )
            case Planes():
                rows = self._node(
                    "Flatten", f"{name}_flat", self._convolve(name, 1, source, kernel)
                )
                return self._node("Add", f"{name}_sum", self._with_side(layer, rows), bias)
            case Dense():
                if self._network.is_board(layer.source):
                    source = self._node("Flatten", f"{name}_flat", source)
                rows = self._with_side(layer, self._node("Gemm", name, source, kernel, bias))
                return self._node("Relu", f"{name}_relu", rows) if layer.relu else rows

    def _attention(self, layer: Attention, source: str, biases: str) -> str:
        node, name = self._node, layer.name
        head_shape = HEAD_PARTS * HEAD_CHANNELS, SQUARES
        heads = self._reshape(f"{name}_heads", source, layer.heads, *head_shape)
        queries, keys, values, gates = parts = [f"{name}_{part}" for part in "qkvg"]
        self.nodes.append(helper.make_node("Split", [heads], parts, f"{name}_split", axis=2))
        logits = node("MatMul", f"{name}_logits", self._transpose(queries), keys)
        bias = node("Gather", f"{name}_bias", biases, self._offsets, axis=1)
        logits = node("Add", f"{name}_biased", logits, bias)
        chances = node("Softmax", f"{name}_chances", logits, axis=-1)
        mixed = node("MatMul", f"{name}_mixed", chances, self._transpose(values))
        shares = node("Sigmoid", f"{name}_shares", gates)
        gated = node("Mul", f"{name}_gated", self._transpose(mixed), shares)
        return self._reshape(name, gated, layer.outputs, 9, 9)

    def _transpose(self, heads: str) -> str:
        return self._node("Transpose", f"{heads}_turned", heads, perm=[0, 1, 3, 2])

    def _reshape(self, name: str, source: str, *sample_shape: int) -> str:
        shape = self._node("Constant", f"{name}_shape", value_ints=[-1, *sample_shape])
        return self._node("Reshape", name, source, shape)

    @functools.cached_property
    def _offsets(self) -> str:
        return self._node("Constant", "offsets", value=numpy_helper.from_array(OFFSET_BETWEEN))

    def _with_side(self, layer: Layer, made: str) -> str:
        """A board takes the hands or the mean, and rows take the history."""
        name, side = layer.name, layer.side
        if side is None:
            return made
        if side.rows == "history":
            return self._node("Gemm", f"{name}_biased", self._history, side.matrix, made)
        rows = "input2"
        if side.rows == "mean":
            rows = self._node("GlobalAveragePool", f"{name}_mean", self._made[layer.source])
        bias = self._convolve(f"{name}_side", 1, rows, side.matrix)
        return self._node("Add", f"{name}_biased", made, bias)

    def _node(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _convolve(self, name: str, size: int, source: str, kernel: str, *bias: str) -> str:
        if size == 1:
            self._pointwise.add(kernel)
        options: dict[str, Any] = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4}
        return self._node("Conv", name, source, kernel, *bias, **options)

    @functools.cached_property
    def _history(self) -> str:
        """Moves come newest first, so the LSTM runs in reverse, from each row's length."""
        node, units = self._node, self._network.history_units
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
