"""An ONNX graph as a plain list of steps, for `torch.graph` to run. It needs no PyTorch."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from kifumill_core.network.onnx.intake import OUTPUTS
from kifumill_core.system.errors import KifumillError

OPERATORS = frozenset(
    """
    Add BatchNormalization Cast Clip Concat ConstantOfShape Conv Div Erf Exp Expand Flatten Gather
    Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LSTM LeakyRelu MatMul Max
    Min Mish Mul Neg Pow ReduceMax ReduceMean ReduceSum Relu Reshape Shape Sigmoid Slice Softmax
    Softplus Split Sqrt Squeeze Sub Swish Tanh Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
"""The standard operators that `torch.operators` has."""

_ONLY_AT_DEFAULT: dict[str, dict[str, Any]] = {
    "Conv": {"auto_pad": "NOTSET"},
    "BatchNormalization": {"training_mode": 0, "spatial": 1},
    "LSTM": {"activations": None, "clip": None, "input_forget": 0, "layout": 0},
    "Swish": {"alpha": 1.0},
    **{name: {"broadcast": 0} for name in ("Add", "Div", "Mul", "Sub")},
}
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
    model: onnx.ModelProto, fix: str = 'set evaluator.backend = "onnxruntime"'
) -> Program:
    """The steps that a checked model's two outputs need. Raises with `fix` if one cannot run."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    steps = []
    for node in model.graph.node:
        attributes = {each.name: _attribute(each) for each in node.attribute}
        step = Step(node.op_type, list(node.input), list(node.output), attributes)
        if step.op == "Constant":
            ((kind, value),) = attributes.items()
            constants[step.outputs[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        elif step.op == "Identity" and step.inputs[0] in constants:  # weights that were equal
            constants[step.outputs[0]] = constants[step.inputs[0]]
        else:
            steps.append(_in_todays_form(step, opset, constants))
    program = pruned(Program(steps, constants))
    lacking = {fault for step in program.steps if (fault := _lack(step))}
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


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _in_todays_form(step: Step, opset: int, constants: dict[str, np.ndarray]) -> Step:
    if step.op == "Dropout":
        return Step("Identity", step.inputs[:1], step.outputs[:1])
    if step.op == "Softmax" and opset < _ALONG_ONE_AXIS_FROM:
        step.attributes = {"axis": 1, **step.attributes, "to_the_end": 1}
    elif step.op == "ConstantOfShape":
        step.inputs.append(f"{step.outputs[0]}:value")
        constants[step.inputs[1]] = step.attributes.pop("value", np.zeros(1, np.float32))
    return step


def _lack(step: Step) -> str:
    """What of a step cannot be run, or nothing."""
    if step.op not in OPERATORS:
        return f"the operator {step.op}"
    for name, default in _ONLY_AT_DEFAULT.get(step.op, {}).items():
        if step.attributes.get(name, default) != default:
            return f"{step.op}'s option {name}"
    if step.op == "LSTM" and any(step.inputs[7:]):
        return "LSTM's peepholes"
    return ""
