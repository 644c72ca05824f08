"""Another program's network in a form that can be trained: its own graph, and named weights.

The weights follow the names and the order of axes of `weights.py`, with a node's index for its
layer. The graph is the model without them. An exporter folds most batch norms into convolutions, so
such a convolution may have a batch norm again among the weights, which the graph does not show.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from kifumill_core.network.onnx.editing import needed_nodes
from kifumill_core.network.onnx.fusion import fuse_for_training
from kifumill_core.network.onnx.intake import OUTPUTS
from kifumill_core.network.onnx.program import Program, Step, host_tensors, read_program
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON, NORM_PARTS, Weights, fold_norm

_LAYER_PARTS: dict[str, tuple[str, ...]] = {
    "BatchNormalization": ("", *NORM_PARTS),
    "Conv": ("", "W", "b"),
    "Gemm": ("", "W", "b"),
    "GroupNormalization": ("", "gamma", "beta"),
    "LSTM": ("", "W", "R", "b"),
    "LayerNormalization": ("", "gamma", "beta"),
    "MatMul": ("W", "W"),
    "PRelu": ("", "gamma"),
    "RMSNormalization": ("", "gamma"),
}
"""For each operator, what its inputs are called if they are weights. Other constants stay fixed."""
_PARTS = _LAYER_PARTS | {
    "Add": ("b", "b"),
    "Attention": ("W", "W", "W", "b"),
    "Einsum": ("W", "W", "W"),
    "Gather": ("W",),
    "GatherND": ("W",),
    "InstanceNormalization": ("", "gamma", "beta"),
    "Mul": ("gamma", "gamma"),
}
"""With the operators in which a single number is no weight, but an epsilon or a scale."""
_REARRANGING = frozenset(
    """
    Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split Squeeze
    Tile Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
"""A weight may pass through these on its way to the operator that uses it."""
_PREFIX = "learned"


def split_weights(model: onnx.ModelProto) -> Weights:
    """Take the weights out of a model that `read_program` accepts. What is left is the graph.

    Each use of a weight gets its own copy, since exporters merge weights that happen to be equal.
    """
    program, nodes, weights = read_program(model), model.graph.node, {}
    constants, fixed = program.constants, host_tensors(program)
    rearrangers = {
        name: index
        for index, node in enumerate(nodes)
        for name in node.output
        if node.op_type in _REARRANGING and name not in constants
    }
    for user in reversed(range(len(nodes))):  # so that a table is named for its last use
        op = nodes[user].op_type
        for use, part in enumerate(_PARTS.get(op, ())[: len(nodes[user].input)]):
            for index, place in _sources(model.graph, rearrangers, user, use) if part else ():
                old = nodes[index].input[place]
                if old not in constants or old in fixed or not _is_weight(constants[old], op):
                    continue
                name, array = f"{_PREFIX}{index}/{part}", constants[old]
                name = f"{_PREFIX}{index}.{place}/{part}" if name in weights else name
                nodes[index].input[place] = name
                weights[name] = np.array(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array)
    _drop_unread(model.graph)
    read = {name for node in model.graph.node for name in node.input}
    return {name: array for name, array in weights.items() if name in read}


def _sources(
    graph: onnx.GraphProto, rearrangers: Mapping[str, int], index: int, place: int
) -> Iterator[tuple[int, int]]:
    """The inputs, as a node's index and a place, whose numbers reach this input unchanged."""
    if (maker := rearrangers.get(graph.node[index].input[place])) is None:
        yield index, place
        return
    node = graph.node[maker]
    for each in range(len(node.input) if node.op_type == "Concat" else 1):
        yield from _sources(graph, rearrangers, maker, each)


def _is_weight(array: np.ndarray, op: str) -> bool:
    """A file does not say which constants were learned, so masks and scales are told by looks."""
    if array.dtype != np.float32 or not array.size or not np.isfinite(array).all():
        return False
    low, high = array.min(), array.max()
    if op == "InstanceNormalization":  # a group norm is exported as one with ones and zeros
        return bool(low < high)
    if array.size <= 2 or op == "BatchNormalization":
        return op in _LAYER_PARTS or array.size > 1
    is_mask = low < high and 0 in (low, high) and ((array == low) | (array == high)).all()
    return not is_mask


def folded_convolutions(graph: onnx.ModelProto) -> dict[str, str]:
    """By layer, the output of each convolution that has a bias and no batch norm after it."""
    nodes = graph.graph.node
    normed = {node.input[0] for node in nodes if node.op_type == "BatchNormalization"}
    return {
        node.input[1].removesuffix("/W"): node.output[0]
        for node in nodes
        if node.op_type == "Conv" and node.output[0] not in normed
        if len(node.input) == 3 and all(name.startswith(_PREFIX) for name in node.input[1:])
    }


def foreign_model(graph: bytes, weights: Weights) -> bytes:
    """A model file with the graph of the original, and these weights."""
    model, folded = onnx.load_model_from_string(graph), dict(weights)
    for layer in folded_convolutions(model):
        if f"{layer}/gamma" in folded:
            fold_norm(folded, layer)
    for name, array in sorted(folded.items()):
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model.SerializeToString()


def foreign_program(graph: bytes, weights: Weights, training: bool) -> Program:
    """Steps that take the weights as inputs, with ONNX's axes, and give the value's logit."""
    program, steps = fuse_for_training(read_program(onnx.load_model_from_string(graph))), []
    for step in program.steps:
        layer = step.inputs[1].removesuffix("/W") if step.op == "Conv" else ""
        if f"{layer}/gamma" in weights:
            raw, norm = f"{layer}:raw", [f"{layer}/{part}" for part in NORM_PARTS]
            steps.append(Step("Conv", step.inputs[:2], [raw], step.attributes))
            step = Step("BatchNormalization", [raw, *norm], step.outputs, {"epsilon": NORM_EPSILON})
        if step.op == "BatchNormalization":
            step.attributes |= {"training_mode": int(training), "momentum": NORM_DECAY}
        steps.append(step)
    return Program(_with_value_logit(steps), program.constants)


def _with_value_logit(steps: list[Step]) -> list[Step]:
    value = OUTPUTS[1]
    last = next(step for step in steps if value in step.outputs)
    if last.op == "Sigmoid":
        last.op = "Identity"
        return steps
    return [*steps, Step("Logit", [value], [value])]  # which takes the chance's place


def _drop_unread(graph: onnx.GraphProto) -> None:
    """Leave only what the policy and the value need: nothing else would be trained."""
    nodes = needed_nodes(graph.node, OUTPUTS)
    needed = {name for node in nodes for name in node.input}
    kept = (
        (graph.node, nodes),
        (graph.initializer, [each for each in graph.initializer if each.name in needed]),
        (graph.output, [each for each in graph.output if each.name in OUTPUTS]),
    )
    for field, messages in kept:
        copies = [type(each).FromString(each.SerializeToString()) for each in messages]
        del field[:]
        field.extend(copies)
