"""An ONNX graph as a plain list of steps, for `torch.graph` to run. It needs no PyTorch."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from kifumill_core.network.onnx.intake import HISTORY, INPUTS, OUTPUTS
from kifumill_core.network.onnx.model_file import WeightFiles
from kifumill_core.network.onnx.side_files import weight_arrays
from kifumill_core.system.errors import KifumillError

OPERATORS = frozenset(
    """
    Abs Add And Attention AveragePool BatchNormalization Cast CastLike Clip Concat ConstantOfShape
    Conv Cos Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu
    Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid
    HardSwish Identity InstanceNormalization IsNaN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mish Mod Mul Neg Not Or PRelu Pad Pow
    RMSNormalization Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Selu Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Sum Swish Tanh Tile
    Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)
"""The standard operators that `torch.operators` has."""
LISTS = {
    "ConstantOfShape": {0},
    "Pad": {1, 2, 3},
    "Range": {0, 1, 2},
    "Slice": {1, 2, 3, 4},
    **{op: {1} for op in ("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze")},
    **{op: {1} for op in OPERATORS if op.startswith("Reduce")},
}
"""The places of the inputs that PyTorch takes as Python numbers, which the host must have."""

_ONLY_AT_DEFAULT: dict[str, dict[str, Any]] = {
    "Attention": {"is_causal": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1},
    "AveragePool": {"auto_pad": "NOTSET", "dilations": [1, 1]},
    "Conv": {"auto_pad": "NOTSET"},
    "GatherND": {"batch_dims": 0},
    "MaxPool": {"auto_pad": "NOTSET"},
    "BatchNormalization": {"training_mode": 0, "spatial": 1},
    "LSTM": {"activations": None, "clip": None, "input_forget": 0, "layout": 0},
    "Swish": {"alpha": 1.0},
    **{name: {"broadcast": 0} for name in ("Add", "Div", "Mul", "Sub")},
}
_WITH_SEVERAL_OUTPUTS = ("LSTM", "Split")
_ALONG_ONE_AXIS_FROM = 13
"""Before this opset, Softmax ran over every axis from its own."""


class Step(msgspec.Struct):
    """One operator. An empty name stands for an input or output that is left out."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = {}


class Program(NamedTuple):
    """A model's graph as a list of steps."""

    steps: list[Step]
    """In running order, from the model's inputs to `OUTPUTS`."""
    constants: dict[str, np.ndarray]


def read_program(
    model: onnx.ModelProto,
    fix: str = 'set evaluator.backend = "onnxruntime"',
    files: WeightFiles | None = None,
) -> Program:
    """The steps that a checked model's two outputs need. Raises with `fix` if one cannot run."""
    constants = weight_arrays(model.graph, files)
    halves = {name for name, array in constants.items() if array.dtype == np.float16}
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    steps = []
    for node in model.graph.node:
        attributes = {each.name: _attribute(each) for each in node.attribute}
        step = Step(node.op_type, list(node.input), list(node.output), attributes)
        if step.op == "Constant":
            ((kind, value),) = attributes.items()
            constants[step.outputs[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        elif _only_renames(step, constants, halves):
            constants[step.outputs[0]] = constants[step.inputs[0]]
        else:
            steps.append(_in_todays_form(step, opset, constants))
    program = pruned(Program(steps, constants))
    read = {name for step in program.steps for name in step.inputs} - {""}
    lacking = {fault for step in program.steps if (fault := _lack(step, read))}
    if not host_tensors(program).isdisjoint((*INPUTS, HISTORY)):
        lacking.add("shapes that depend on the position")
    if lacking or model.graph.sparse_initializer:
        raise KifumillError(
            f"the PyTorch back end lacks {', '.join(sorted(lacking)) or 'sparse weights'}, "
            f"which this model uses: {fix}"
        )
    return program


def pruned(program: Program) -> Program:
    """Without the steps and constants that the outputs do not need."""
    needed, steps = set(OUTPUTS), []
    for step in reversed(program.steps):
        if not needed.isdisjoint(step.outputs):
            steps.append(step)
            needed.update(filter(None, step.inputs))
    constants = {name: array for name, array in program.constants.items() if name in needed}
    return Program(steps[::-1], constants)


def host_tensors(program: Program) -> set[str]:
    """Those that stay on the host: constants that are no floats, and all that `LISTS` need.

    To read a number back from a GPU would stall it, and cannot be part of a CUDA graph.
    """
    needed: set[str] = set()
    for step in reversed(program.steps):
        if step.op != "Shape" and not needed.isdisjoint(step.outputs):
            needed.update(filter(None, step.inputs))
        places = LISTS.get(step.op, ())
        needed.update(name for place, name in enumerate(step.inputs) if name and place in places)
    return needed | {name for name, array in program.constants.items() if array.dtype.kind != "f"}


def _only_renames(step: Step, constants: dict[str, np.ndarray], halves: set[str]) -> bool:
    """As with weights that were equal, and a large model's, which stay in their file's fp16."""
    sources = {"Identity": constants.keys(), "Cast": halves}.get(step.op)
    return sources is not None and step.inputs[0] in sources


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _in_todays_form(step: Step, opset: int, constants: dict[str, np.ndarray]) -> Step:
    if step.op == "Dropout":
        return Step("Identity", step.inputs[:1], step.outputs[:1])
    if step.op in ("Softmax", "LogSoftmax") and opset < _ALONG_ONE_AXIS_FROM:
        step.attributes = {"axis": 1, **step.attributes, "to_the_end": 1}
    elif step.op == "ConstantOfShape":
        step.inputs.append(f"{step.outputs[0]}:value")
        constants[step.inputs[1]] = step.attributes.pop("value", np.zeros(1, np.float32))
    return step


def _lack(step: Step, read: set[str]) -> str:
    """What of a step cannot be run, or nothing. `read` has the tensors that any step reads."""
    if step.op not in OPERATORS:
        return f"the operator {step.op}"
    for name, default in _ONLY_AT_DEFAULT.get(step.op, {}).items():
        if step.attributes.get(name, default) != default:
            return f"{step.op}'s option {name}"
    if step.op == "LSTM" and any(step.inputs[7:]):
        return "LSTM's peepholes"
    if step.op == "Attention" and any(step.inputs[4:]):
        return "Attention's cache"
    if step.op not in _WITH_SEVERAL_OUTPUTS and not read.isdisjoint(step.outputs[1:]):
        return f"{step.op}'s further outputs"
    if step.op in ("AveragePool", "MaxPool") and not _is_plain_pool(step.attributes):
        return f"{step.op} with uneven padding, or not over a board"
    return ""


def _is_plain_pool(attributes: dict[str, Any]) -> bool:
    pads, sides = attributes.get("pads", [0] * 4), attributes["kernel_shape"]
    return len(sides) == 2 and pads[:2] == pads[2:] and 2 * max(pads) <= min(sides)
