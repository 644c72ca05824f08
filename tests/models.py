"""Small ONNX models in dlshogi's layout that kifumill did not make, and what they should answer."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from generator.evaluators.accuracy import Answers
from kifumill_core.shogi.leaves import hand_bits

CHANNELS = 8
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="no trap on division here")


def foreign_model(seed=0, hand_planes=57, batch="N", opset=17, sigmoid=True, recurrent=False):
    """Shaped like dlshogi's: three first convolutions, a batch norm, a block and two heads."""
    rng, nodes, weights = np.random.default_rng(seed), [], []

    def weight(*shape, scale, around=0.0):
        array = (around + scale * rng.standard_normal(shape)).astype(np.float32)
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def node(kind, *inputs, output=None, **attributes):
        nodes.append(helper.make_node(kind, inputs, [output or f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(source, inputs, outputs, size, scale=0.15):
        filters = weight(outputs, inputs, size, size, scale=scale)
        return node("Conv", source, filters, weight(outputs, scale=0.1), pads=[size // 2] * 4)

    board = node("Add", conv("input1", 62, CHANNELS, 3), conv("input1", 62, CHANNELS, 1))
    stem = node("Add", board, conv("input2", hand_planes, CHANNELS, 1))
    norm = [weight(CHANNELS, scale=0.1, around=around) for around in (1, 0, 0, 1)]
    trunk = node("Relu", node("BatchNormalization", stem, *norm))
    if recurrent:  # with global pooling, and a memory of the latest moves
        moves = node("Gather", weight(2188, 4, scale=1), node("Transpose", "history"))
        gates = weight(1, 4 * CHANNELS, 4, scale=1), weight(1, 4 * CHANNELS, CHANNELS, scale=0.3)
        states = node("LSTM", moves, *gates, hidden_size=CHANNELS)
        memory = node("Transpose", node("ReduceMean", states, axes=[0]), perm=[2, 3, 0, 1])
        pooled = conv(node("GlobalAveragePool", trunk), CHANNELS, CHANNELS, 1)
        trunk = node("Add", trunk, node("Add", pooled, memory))
    branch = conv(node("Relu", conv(trunk, CHANNELS, CHANNELS, 3)), CHANNELS, CHANNELS, 3)
    trunk = node("Relu", node("Add", branch, trunk))
    node("Flatten", conv(trunk, CHANNELS, 27, 1, scale=0.5), output="output_policy")
    flat = node("Flatten", node("Relu", conv(trunk, CHANNELS, 2, 1, scale=0.5)))
    logit = node("Gemm", flat, weight(162, 1, scale=0.06), weight(1, scale=0.1))
    node("Sigmoid" if sigmoid else "Identity", logit, output="output_value")

    def port(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *shape])

    inputs = [port("input1", 62, 9, 9), port("input2", hand_planes, 9, 9)]
    if recurrent:
        inputs.append(helper.make_tensor_value_info("history", TensorProto.INT32, [batch, 16]))
    if opset < 10:  # exporters of that time listed the weights too
        inputs += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    outputs = [port("output_policy", 2187), port("output_value", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "foreign", inputs, outputs, weights),
        ir_version=3 if opset < 10 else 8,
        opset_imports=[helper.make_opsetid("", opset)],
    )


def edit_weight(model, index, change):
    tensor = model.graph.initializer[index]
    array = change(numpy_helper.to_array(tensor).copy()).astype(np.float32)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def plain_answers(model, leaves):
    """By NumPy and a bare session, one row at a time: none of the evaluators' code takes part."""
    if isinstance(model, bytes):
        model = onnx.load_from_string(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    batch, hand_planes = session.get_inputs()[1].shape[:2]
    batch = batch if isinstance(batch, int) else 1
    logits, values = [], []
    for row, features in enumerate(leaves.features):
        bits = np.unpackbits(features, bitorder="little").astype(np.float32)
        board = bits[: 62 * 88].reshape(62, 88)[:, :81].reshape(62, 9, 9)
        hands = bits[62 * 88 :][hand_bits(hand_planes)].reshape(-1, 1, 1)
        planes = np.tile(board, (batch, 1, 1, 1)), np.tile(hands, (batch, 1, 9, 9))
        history = np.tile(features[704:].view("<u2").astype(np.int32), (batch, 1))
        names = [port.name for port in session.get_inputs()]
        policy, value = session.run(None, dict(zip(names, (*planes, history), strict=False)))
        logits.append(policy[0, leaves.labels[leaves.offsets[row] : leaves.offsets[row + 1]]])
        values.append(value[0, 0])
    return Answers(leaves.offsets, np.concatenate(logits), np.array(values))


def crashing_model():
    """Divides the least int64 by -1, which an x86 processor answers with SIGFPE."""
    model = foreign_model()
    model.graph.node[-1].output[0] = "value"
    for name, number in (("least", -(2**63)), ("minus", -1)):
        model.graph.initializer.append(numpy_helper.from_array(np.array([number], np.int64), name))
    model.graph.node.extend(
        [
            helper.make_node("Div", ["least", "minus"], ["quotient"]),
            helper.make_node("Cast", ["quotient"], ["factor"], to=TensorProto.FLOAT),
            helper.make_node("Mul", ["value", "factor"], ["output_value"]),
        ]
    )
    return model.SerializeToString()


def with_weights_in_fp16(model):
    """As the tools that halve a file's size leave it: each weight has a Cast back to float32."""
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            name, numbers = tensor.name, numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(numbers, f"{name}_half"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return model


def converted_to_fp16(model, keep_io_types=False):
    """It computes in fp16, and takes and gives it too unless `keep_io_types`."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=keep_io_types)
