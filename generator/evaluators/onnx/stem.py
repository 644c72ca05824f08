"""Cuts the first layer off an ONNX model, so that our kernel computes it from the packed bits."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.network.cpu.stem import FirstLayer
from kifumill_core.network.onnx.editing import with_graph
from kifumill_core.network.onnx.feeding import Feeder, history_input
from kifumill_core.network.onnx.intake import INPUTS, ModelSpec
from kifumill_core.shogi.leaves import BOARD_PLANES, hand_bits

STEM = "stem:sums"
"""The input of the rest of the network: float32 (rows, 9, 9, channels)."""


class Stem(NamedTuple):
    """The weights of a first layer, in float32. They are the arguments of `FirstLayer`."""

    taps: np.ndarray  # (3, 3, 62, channels)
    hands: np.ndarray  # (bits, channels), by packed bit, with zeros for one that is not read
    bias: np.ndarray  # (channels,)

    def feeder(self, spec: ModelSpec, rows: int) -> Feeder:
        """The feeder of the model that this layer was cut off."""
        layer = FirstLayer(*self, rows)
        return lambda features: {STEM: layer(features)} | history_input(spec, features)


def split_stem(model: onnx.ModelProto, spec: ModelSpec) -> tuple[Stem, onnx.ModelProto] | None:
    """The stem and the rest, if the inputs go only into convolutions that are then added up."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    stems: dict[str, Stem] = {}
    rest = []
    for node in model.graph.node:
        if stem := _convolution(node, weights, spec) or _sum(node, stems):
            stems[node.output[0]] = stem
        else:
            rest.append(node)
    read = {name for node in rest for name in node.input}
    if len(read & stems.keys()) != 1 or not read.isdisjoint(INPUTS):
        return None
    (joint,) = read & stems.keys()
    shape = [spec.fixed_batch or "batch", 9, 9, len(stems[joint].bias)]
    sums = helper.make_tensor_value_info(STEM, TensorProto.FLOAT, shape)
    nodes = [helper.make_node("Transpose", [STEM], [joint], perm=[0, 3, 1, 2]), *rest]
    inputs = [sums, *(value for value in model.graph.input if value.name not in INPUTS)]
    return stems[joint], with_graph(model, "body", nodes, inputs, model.graph.output)


def _convolution(
    node: onnx.NodeProto, weights: dict[str, TensorProto], spec: ModelSpec
) -> Stem | None:
    """A plain 1 x 1 convolution of either input, or a 3 x 3 one of the board."""
    if node.op_type != "Conv" or node.input[0] not in INPUTS or set(node.input[1:]) - set(weights):
        return None
    filters, *bias = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
    channels, size, on_board = len(filters), filters.shape[-1], node.input[0] == "input1"
    plain = {
        "auto_pad": b"NOTSET",
        "dilations": [1, 1],
        "group": 1,
        "kernel_shape": [size, size],
        "pads": [size // 2] * 4,
        "strides": [1, 1],
    }
    given = {"pads": [0] * 4} | {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if plain | given != plain or filters.shape[2:] not in ((1, 1), (3, 3) if on_board else None):
        return None
    bits = hand_bits(spec.hand_planes)
    stem = Stem(
        np.zeros((3, 3, BOARD_PLANES, channels), np.float32),
        np.zeros((bits.max() + 1, channels), np.float32),
        np.array(bias[0] if bias else np.zeros(channels), np.float32),
    )
    if on_board:
        reach = slice(1 - size // 2, 2 + size // 2)
        stem.taps[reach, reach] = filters.transpose(2, 3, 1, 0)
    else:
        stem.hands[bits] = filters[:, :, 0, 0].T
    return stem


def _sum(node: onnx.NodeProto, stems: dict[str, Stem]) -> Stem | None:
    if node.op_type != "Add" or not set(node.input) <= stems.keys():
        return None
    return Stem(*map(np.add, stems[node.input[0]], stems[node.input[1]]))
