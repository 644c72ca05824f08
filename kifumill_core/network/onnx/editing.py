"""What every rewriting of an ONNX graph needs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import NodeProto, ValueInfoProto, helper


def all_of(kind: type, message: Message) -> Iterator[Any]:
    """Every message of a kind at any depth. Going by reflection, it misses no field."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not isinstance(value, Message):
            for child in value:
                yield from all_of(kind, child)
        elif message.HasField(field.name):
            yield from all_of(kind, value)


def has_subgraphs(nodes: Iterable[NodeProto]) -> bool:
    """Whether any is a branch or a loop, which reads tensors without naming them as inputs."""
    return any(attribute.HasField("g") for node in nodes for attribute in node.attribute)


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> Sequence[NodeProto]:
    """Those that lead to the tensors named in `outputs`, or all if there are subgraphs."""
    if has_subgraphs(nodes):
        return nodes
    makers = {name: node for node in nodes for name in node.output if name}
    wanted, waiting = set(outputs), list(outputs)
    while waiting:  # not one pass backwards: the conversion to fp16 leaves the nodes out of order
        if node := makers.get(waiting.pop()):
            waiting += set(node.input) - wanted
            wanted.update(filter(None, node.input))
    return [node for node in nodes if not wanted.isdisjoint(node.output)]


def with_graph(
    model: onnx.ModelProto,
    name: str,
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
) -> onnx.ModelProto:
    """A new model with the weights and the opsets of `model`."""
    weights, sparse = model.graph.initializer, model.graph.sparse_initializer
    graph = helper.make_graph(nodes, name, inputs, outputs, weights, sparse_initializer=sparse)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def with_outputs(model: onnx.ModelProto, tensors: Iterable[str]) -> onnx.ModelProto:
    """A model that gives these inner tensors in place of its own outputs, for measuring them."""
    outputs = [ValueInfoProto(name=name) for name in tensors]
    return with_graph(model, "probe", model.graph.node, model.graph.input, outputs)
