"""Rewrites a model that is partly or wholly in fp16 as the same network in float32.

Everything after the intake then meets one type, and each evaluator chooses its own precision. The
rewrite loses nothing, since every fp16 number is a float32 number.
"""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from kifumill_core.network.onnx.editing import all_of, has_subgraphs
from kifumill_core.network.onnx.side_files import check_weight, is_external

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_NAMING_A_TYPE = ("dtype", "softmax_precision", "stash_type", "to")


def widen(model: onnx.ModelProto) -> None:
    """Change the model in place. A linked weight stays as it is in its file, behind a Cast."""
    graph = model.graph
    if not _has_halves(graph):
        return
    for tensor in all_of(TensorProto, model):
        if tensor.data_type == _HALF and not is_external(tensor):
            check_weight(tensor)
            numbers = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(numbers, tensor.name))
    for kind in all_of(TypeProto.Tensor, model):
        if kind.elem_type == _HALF:
            kind.elem_type = _FLOAT
    for attribute in all_of(AttributeProto, model):
        if _names_half(attribute):
            attribute.i = _FLOAT
    if not has_subgraphs(graph.node):
        _drop_idle_casts(graph)
    del graph.value_info[:]
    for tensor in graph.initializer:
        if tensor.data_type == _HALF:
            name, tensor.name = tensor.name, f"{tensor.name}:fp16"
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=_FLOAT))


def _names_half(attribute: AttributeProto) -> bool:
    return attribute.name in _NAMING_A_TYPE and attribute.i == _HALF


def _has_halves(graph: onnx.GraphProto) -> bool:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
    return (
        any(tensor.data_type == _HALF for tensor in tensors)
        or any(port.type.tensor_type.elem_type == _HALF for port in graph.input)
        or any(map(_names_half, attributes))
    )


def _drop_idle_casts(graph: onnx.GraphProto) -> None:
    """Casts from float32 to float32 would hide weights and inputs from the later rewrites."""
    ports = {each.name for each in (*graph.input, *graph.output)}
    values = (*graph.input, *graph.value_info)
    floats = {each.name for each in values if each.type.tensor_type.elem_type == _FLOAT}
    floats |= {each.name for each in graph.initializer if each.data_type in (_HALF, _FLOAT)}
    renamed: dict[str, str] = {}

    def final(name: str) -> str:
        while name in renamed:
            name = renamed[name]
        return name

    for index, node in reversed(list(enumerate(graph.node))):
        if not _is_cast_to_float(node) or node.input[0] not in floats:
            continue
        # Converters make a name by adding to the original, so the shorter one is kept.
        names = final(node.input[0]), final(node.output[0])
        kept, dropped = sorted(names, key=lambda name: (name not in ports, len(name)))
        if dropped != kept and dropped not in ports:
            renamed[dropped] = kept
            del graph.node[index]
    for tensor in graph.initializer:
        tensor.name = final(tensor.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(final, node.input)], [*map(final, node.output)]


def _is_cast_to_float(node: onnx.NodeProto) -> bool:
    to_float = any(each.name == "to" and each.i == _FLOAT for each in node.attribute)
    return node.op_type == "Cast" and to_float and len(node.input) == len(node.output) == 1
