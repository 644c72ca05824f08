"""Rewrites a network's trunk to run in 8-bit integers on the CPU.

Convolutions and the sums and poolings between them become integer operators, each with its ReLU
folded into its output range. The heads stay in float: they cost little, and their rounding would go
straight into the answers.

ONNX Runtime's `quantize_static` is not used. Left to choose the nodes, it doubles or trebles the
policy's error. Given those of `_plan`, its model is as fast and as accurate as ours, but each new
model takes three to four times as long to convert, and needs room on disk for temporary files.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from generator.evaluators.host import Tensors
from kifumill_core.network.onnx.intake import new_session
from kifumill_core.system.errors import KifumillError

WEIGHT_LIMIT = 64
"""AVX2 adds two u8 x s8 products in 16 bits and saturates: 2 x 255 x 64 is the most that fits."""

_BETWEEN_CONVOLUTIONS = ("Add", "GlobalAveragePool")
_VENDOR = "com.microsoft"
"""The domain of their integer forms."""

Ranges = dict[str, tuple[float, float]]


class _Step(NamedTuple):
    """A node that will run in integers."""

    node: onnx.NodeProto
    operands: list[str]
    result: str
    """The node's output, or that of the ReLU that it absorbs."""


def quantise(model: onnx.ModelProto, calibration: Iterable[Tensors]) -> onnx.ModelProto:
    """The same model with an integer trunk, scaled to what these inputs make of each tensor."""
    steps = _plan(model.graph)
    if not steps:
        raise KifumillError("it has no plain trunk of convolutions")
    tensors = {name for step in steps.values() for name in (*step.operands, step.result)}
    return _Rewrite(model, measure_ranges(model, sorted(tensors), calibration)).apply(steps)


def _plan(graph: onnx.GraphProto) -> dict[str, _Step]:
    """The steps, by their node's own output."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return {}  # a subgraph reads outer tensors without naming them as inputs
    weights = {tensor.name: tensor for tensor in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    readers.update(value.name for value in graph.output)
    relus = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Relu"}
    trunk = _trunk(graph, weights)
    steps: dict[str, _Step] = {}
    integers: set[str] = set()
    for node in graph.node:
        output = node.output[0]
        if node.op_type == "Conv" and output in trunk and set(node.input[1:]) <= weights.keys():
            operands = [node.input[0]]
        elif node.op_type in _BETWEEN_CONVOLUTIONS and set(node.input) <= integers:
            operands = list(node.input)
        else:
            continue
        result = relus.get(output, output) if readers[output] == 1 else output
        steps[output] = _Step(node, operands, result)
        integers.update([*operands, result])
    return steps


def _trunk(graph: onnx.GraphProto, weights: dict[str, onnx.TensorProto]) -> set[str]:
    """The outputs of convolutions wider than one square, and every tensor that leads to one."""
    trunk: set[str] = set()
    for node in reversed(graph.node):
        filters = weights.get(node.input[1]) if node.op_type == "Conv" else None
        if (filters and max(filters.dims[2:]) > 1) or not trunk.isdisjoint(node.output):
            trunk.update([*node.input, *node.output])
    return trunk


def measure_ranges(
    model: onnx.ModelProto, names: list[str], calibration: Iterable[Tensors]
) -> Ranges:
    """The least and the greatest value of each tensor, 0 included."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = new_session(probe)
    lows, highs = np.zeros(len(names)), np.zeros(len(names))
    for inputs in calibration:
        tensors = session.run(names, inputs)
        lows = np.minimum(lows, [tensor.min() for tensor in tensors])
        highs = np.maximum(highs, [tensor.max() for tensor in tensors])
    if not np.isfinite(highs - lows).all():
        raise KifumillError("its trunk overflows")
    return {name: (float(lows[i]), float(highs[i])) for i, name in enumerate(names)}


class _Rewrite:
    """Copies a graph node by node, converting tensors where float and integer nodes meet."""

    def __init__(self, model: onnx.ModelProto, ranges: Ranges) -> None:
        self._model, self._ranges = model, ranges
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._in_integers: set[str] = set()
        self._only_in_integers: set[str] = set()

    def apply(self, steps: dict[str, _Step]) -> onnx.ModelProto:
        graph = self._model.graph
        absorbed = {step.result for step in steps.values()}
        for node in graph.node:
            if node.output[0] in steps:
                self._add_step(steps[node.output[0]])
            elif node.output[0] not in absorbed:
                self._as_floats(list(node.input))
                self._nodes.append(node)
        self._as_floats([value.name for value in graph.output])
        used = dict.fromkeys(name for node in self._nodes for name in node.input)
        rewritten = helper.make_graph(
            self._nodes,
            "int8",
            graph.input,
            graph.output,
            [self._weights[name] for name in used if name in self._weights],
            sparse_initializer=graph.sparse_initializer,
        )
        opsets = {opset.domain: opset.version for opset in self._model.opset_import}
        opsets[""] = max(opsets.get("", 0), 10)  # the first with integer convolutions
        opsets[_VENDOR] = 1
        return helper.make_model(
            rewritten,
            ir_version=self._model.ir_version,
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )

    def _add_step(self, step: _Step) -> None:
        inputs = [name for operand in step.operands for name in self._as_integers(operand)]
        result, *scaling = self._integer_names(step.result)
        if (kind := step.node.op_type) in _BETWEEN_CONVOLUTIONS:
            node = helper.make_node(f"QLinear{kind}", inputs + scaling, [result], domain=_VENDOR)
        else:
            *filters, bias = self._integer_filters(step)
            node = helper.make_node("QLinearConv", [*inputs, *filters, *scaling, bias], [result])
            node.attribute.extend(step.node.attribute)
        self._nodes.append(node)
        self._in_integers.add(step.result)
        self._only_in_integers.add(step.result)

    def _integer_filters(self, step: _Step) -> list[str]:
        """Weights, their scale for each output channel, their zero point, and the bias."""
        weights, *given_bias = (
            numpy_helper.to_array(self._weights[n]) for n in step.node.input[1:]
        )
        bias = given_bias[0] if given_bias else np.zeros(len(weights), np.float32)
        input_scale, _ = self._scaling(step.operands[0])
        rows = weights.reshape(len(weights), -1)
        # The floor keeps the bias of a channel whose weights have died within 32 bits.
        floor = np.abs(bias) / (input_scale * 2**30) + 1e-20
        scale = np.maximum(np.abs(rows).max(axis=1) / WEIGHT_LIMIT, floor).astype(np.float32)
        arrays = {
            "weights": np.rint(rows / scale[:, None]).astype(np.int8).reshape(weights.shape),
            "weight_scale": scale,
            "weight_zero": np.zeros(len(weights), np.int8),
            "bias": np.rint(bias / (scale * np.float64(input_scale))).astype(np.int32),
        }
        return [self._constant(f"{step.result}:{role}", array) for role, array in arrays.items()]

    def _scaling(self, name: str) -> tuple[float, int]:
        """The step between two of a tensor's 256 levels, and the level that means 0."""
        low, high = self._ranges[name]
        scale = max(high - low, 1e-6) / 255
        return scale, round(-low / scale)

    def _integer_names(self, name: str) -> list[str]:
        scale, zero = self._scaling(name)
        return [
            f"{name}:integers",
            self._constant(f"{name}:scale", np.array(scale, np.float32)),
            self._constant(f"{name}:zero", np.array(zero, np.uint8)),
        ]

    def _as_integers(self, name: str) -> list[str]:
        names = self._integer_names(name)
        if name not in self._in_integers:
            self._in_integers.add(name)
            self._nodes.append(helper.make_node("QuantizeLinear", [name, *names[1:]], names[:1]))
        return names

    def _as_floats(self, names: list[str]) -> None:
        for name in names:
            if name in self._only_in_integers:
                self._only_in_integers.remove(name)
                node = helper.make_node("DequantizeLinear", self._integer_names(name), [name])
                self._nodes.append(node)

    def _constant(self, name: str, array: NDArray[np.generic]) -> str:
        self._weights[name] = numpy_helper.from_array(array, name)
        return name
