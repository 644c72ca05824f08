"""Wraps a model so that packed bits go to the device and only the legal moves' logits come back.

Every shape is fixed. The wrapper uses only Cast, Flatten, Gather and Reshape, which mean the same
in every opset that a model may have, and which TensorRT takes: it has no bit operations.
A recurrent model keeps its history input. The value's sigmoid is left to the host, because
TensorRT chooses each layer's type itself, and fp16 is too coarse for it.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.network.onnx.editing import needed_nodes, with_graph
from kifumill_core.network.onnx.intake import HISTORY, ModelSpec
from kifumill_core.network.onnx.value_logit import value_logit
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    FEATURE_BYTES,
    HAND_OFFSET,
    HISTORY_PLIES,
    PLANE_BYTES,
    hand_bits,
)

FEATURES = "packed:features"
"""uint8 (rows, FEATURE_BYTES)"""
MOVES = "packed:moves"
"""int32 (moves,): indices into the flattened policy"""
LOGITS = "packed:logits"
"""float32 (moves,)"""
VALUE_LOGITS = "packed:value_logits"
"""float32 (rows,): the values before their sigmoid"""
VALUES = "packed:values"
"""float32 (rows,): in place of VALUE_LOGITS, for a model that does not end in a sigmoid"""


def wrap(model: onnx.ModelProto, spec: ModelSpec, rows: int, moves: int) -> onnx.ModelProto:
    """The model with packed `rows` as its input, and `moves` gathered logits as its policy."""
    logit = value_logit(
        {name: (node.op_type, node.input) for node in model.graph.node for name in node.output}
    )
    values = VALUE_LOGITS if logit else VALUES
    before = [
        # TensorRT casts uint8 to floats alone.
        helper.make_node("Cast", [FEATURES], ["packed:floats"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["packed:floats"], ["packed:bytes"], to=TensorProto.INT32),
        helper.make_node("Gather", ["packed:bits_of_byte", "packed:bytes"], ["packed:octets"]),
        helper.make_node("Flatten", ["packed:octets"], ["packed:bits"]),
        helper.make_node("Gather", ["packed:bits", "packed:board_bits"], ["input1"], axis=1),
        helper.make_node("Gather", ["packed:bits", "packed:hand_bits"], ["input2"], axis=1),
    ]
    after = [
        helper.make_node("Reshape", ["output_policy", "packed:flat"], ["packed:policy"]),
        helper.make_node("Gather", ["packed:policy", MOVES], [LOGITS]),
        helper.make_node("Cast", [logit or "output_value"], ["packed:value"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["packed:value", "packed:flat"], [values]),
    ]
    history = helper.make_tensor_value_info(HISTORY, TensorProto.INT32, [rows, HISTORY_PLIES])
    inputs = [
        helper.make_tensor_value_info(FEATURES, TensorProto.UINT8, [rows, FEATURE_BYTES]),
        helper.make_tensor_value_info(MOVES, TensorProto.INT32, [moves]),
        *([history] if spec.reads_history else []),
    ]
    sizes = {LOGITS: moves, values: rows}
    outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [sizes[n]]) for n in sizes]
    # ONNX Runtime would also run the nodes that lead to no output.
    nodes = needed_nodes([*before, *model.graph.node, *after], sizes)
    wrapped = with_graph(model, "packed", nodes, inputs, outputs)
    wrapped.graph.initializer.extend(_tables(spec.hand_planes))
    return wrapped


def plane_bits(hand_planes: int) -> tuple[np.ndarray, np.ndarray]:
    """For `input1` and `input2`, as int32 (planes, 9, 9): each square's bit in the features."""
    squares = np.arange(81, dtype=np.int32).reshape(9, 9)
    board = np.arange(BOARD_PLANES, dtype=np.int32)[:, None, None] * 8 * PLANE_BYTES
    hands = hand_bits(hand_planes)[:, None, None] + 8 * HAND_OFFSET
    return board + squares, np.tile(hands, (9, 9))


def _tables(hand_planes: int) -> list[TensorProto]:
    every_byte = np.arange(256, dtype=np.uint8)[:, None]
    board, hands = plane_bits(hand_planes)
    tables = {
        "bits_of_byte": np.unpackbits(every_byte, axis=1, bitorder="little").astype(np.float32),
        "board_bits": board,
        "hand_bits": hands,
        "flat": np.array([-1], np.int64),
    }
    return [numpy_helper.from_array(table, f"packed:{name}") for name, table in tables.items()]
