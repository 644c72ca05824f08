"""A network's first layer, computed from the packed bits without unpacking them.

About one input in twenty is set. Adding up the filters of the set bits gives the same sums as the
convolutions over the planes, for a fraction of the work.
"""

from typing import NamedTuple

import numpy as np
import onnx
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from generator.evaluators.host import Feeder, Tensors, history_input
from kifumill_core.jit import inline, kernel
from kifumill_core.network.onnx.intake import INPUTS, ModelSpec
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_OFFSET, PLANE_BYTES

STEM = "stem:sums"
"""The input of the rest of the network: float32 (rows, 9, 9, channels)."""

Floats = NDArray[np.float32]


class Stem(NamedTuple):
    """What each set input adds to the sums."""

    board: Floats  # (62, 3, 3, channels): to the squares around it, by file and rank
    hands: Floats  # (hand planes, channels): to every square
    bias: Floats  # (channels,)

    def feeder(self, spec: ModelSpec, rows: int) -> Feeder:
        sums = np.zeros((rows, 9, 9, len(self.bias)), np.float32)
        flat = Stem(*(array.ravel() for array in self))

        def feed(features: NDArray[np.uint8]) -> Tensors:
            _sum_filters(features, flat, sums.reshape(rows, -1))
            return {STEM: sums[: len(features)]} | history_input(spec, features)

        return feed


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
    graph = helper.make_graph(
        [helper.make_node("Transpose", [STEM], [joint], perm=[0, 3, 1, 2]), *rest],
        "body",
        [sums, *(value for value in model.graph.input if value.name not in INPUTS)],
        model.graph.output,
        model.graph.initializer,
        sparse_initializer=model.graph.sparse_initializer,
    )
    body = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return stems[joint], body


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
    stem = Stem(
        np.zeros((BOARD_PLANES, 3, 3, channels), np.float32),
        np.zeros((spec.hand_planes, channels), np.float32),
        np.array(bias[0] if bias else np.zeros(channels), np.float32),
    )
    if on_board:
        reach = slice(1 - size // 2, 2 + size // 2)
        stem.board[:, reach, reach] = filters.transpose(1, 2, 3, 0)[:, ::-1, ::-1]
    else:
        stem.hands[:] = filters[:, :, 0, 0].T
    return stem


def _sum(node: onnx.NodeProto, stems: dict[str, Stem]) -> Stem | None:
    if node.op_type != "Add" or not set(node.input) <= stems.keys():
        return None
    return Stem(*map(np.add, stems[node.input[0]], stems[node.input[1]]))


@inline
def _add(sums: Floats, at: int, weights: Floats, start: int, count: int) -> None:
    for i in range(count):  # unsigned indices need no wrap-around, so this vectorises
        sums[np.uint64(at + i)] += weights[np.uint64(start + i)]


@inline
def _add_around(sums: Floats, stem: Stem, plane: int, square: int) -> None:
    """A file's ranks lie side by side, so each file is one run."""
    channels, file, rank = len(stem.bias), square // 9, square % 9
    top, bottom = max(rank - 1, 0), min(rank + 2, 9)
    for near in range(max(file - 1, 0), min(file + 2, 9)):
        tap = 9 * plane + 3 * (near - file + 1) + top - rank + 1
        at, count = (9 * near + top) * channels, (bottom - top) * channels
        _add(sums, at, stem.board, tap * channels, count)


@kernel
def _sum_filters(features: NDArray[np.uint8], stem: Stem, all_sums: Floats) -> None:
    """`stem` holds flat arrays, and `all_sums` is (rows, 81 x channels)."""
    channels = len(stem.bias)
    for row in range(len(features)):
        bits, sums = features[row], all_sums[row]
        sums[:] = 0
        _add(sums, 0, stem.bias, 0, channels)
        for plane in range(len(stem.hands) // channels):
            if bits[HAND_OFFSET + plane // 8] >> plane % 8 & 1:
                _add(sums, 0, stem.hands, plane * channels, channels)
        for square in range(1, 81):
            _add(sums, square * channels, sums, 0, channels)
        for byte in range(HAND_OFFSET):
            left = np.int64(bits[byte])
            while left:
                square = 8 * (byte % PLANE_BYTES) + trailing_zeros(left)
                _add_around(sums, stem, byte // PLANE_BYTES, square)
                left &= left - 1
