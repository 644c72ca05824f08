"""Has ONNX Runtime quantise a network's trunk to 8-bit integers, for the CPU.

The convolutions, and the sums, poolings and ReLUs between them, run in integers. The heads stay in
float: they cost little, and their rounding would double or treble the policy's error.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime

from kifumill_core.network.onnx.editing import has_subgraphs, needed_nodes
from kifumill_core.network.onnx.feeding import Tensors
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

_OLDEST_OPSET = 11
"""The quantiser would convert an older model itself, but with a warning in the log."""


def quantise(model: onnx.ModelProto, calibration: Iterator[Tensors]) -> onnx.ModelProto:
    """The model with an integer trunk, scaled to the ranges that these inputs give its tensors.

    It renames the nodes of `model`, because the quantiser picks nodes by name.
    """
    if not _integer_nodes(model.graph):
        raise KifumillError("it has no plain trunk of convolutions")
    try:
        with tempfile.TemporaryDirectory(prefix="kifumill-") as scratch, np.errstate(all="ignore"):
            return _quantise_in(Path(scratch, "model.onnx"), model, calibration)
    except Exception as error:  # a full disk, or any of the quantiser's many kinds
        raise KifumillError(f"ONNX Runtime could not quantise it ({one_line(error)})") from error


def _quantise_in(
    path: Path, model: onnx.ModelProto, calibration: Iterator[Tensors]
) -> onnx.ModelProto:
    from onnxruntime import quantization  # slow to import

    if any(each.version < _OLDEST_OPSET for each in model.opset_import if not each.domain):
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    nodes = _integer_nodes(model.graph)
    quantization.quant_utils.add_pre_process_metadata(model)  # or it logs advice to pre-process
    onnxruntime.set_default_logger_severity(4)  # its session's errors reach us as exceptions
    onnx.save(model, path)
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(calibration, None)),
        quantization.QuantFormat.QOperator,
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        nodes_to_quantize=[node.name for node in nodes],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        # Weights stay within 64, since AVX2 adds two products in 16 bits: 2 x 255 x 64 just fits.
        reduce_range=True,
    )
    return onnx.load(path)


def _integer_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The convolutions wider than one square and those that lead to one, with what joins them."""
    if has_subgraphs(graph.node):
        return []
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    plain = [n for n in graph.node if n.op_type == "Conv" and set(n.input[1:]) <= shapes.keys()]
    wide = [node.output[0] for node in plain if max(shapes[node.input[1]][2:]) > 1]
    trunk = {node.output[0] for node in needed_nodes(graph.node, wide) if node in plain}
    readers = Counter(name for node in graph.node for name in node.input)
    readers.update(value.name for value in graph.output)
    nodes, integers = [], set[str]()
    for node in graph.node:
        # A ReLU becomes the range of the node before it, so nothing else may read that node.
        folds = node.op_type == "Relu" and readers[node.input[0]] == 1
        joins = folds or node.op_type in ("Add", "GlobalAveragePool")
        if node.output[0] in trunk or (joins and set(node.input) <= integers):
            nodes.append(node)
            integers.update([node.input[0], node.output[0]])
    return nodes
