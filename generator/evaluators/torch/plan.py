"""A model as the PyTorch evaluator takes it: a plan of steps, and its weights in one flat array.

Models of one shape have equal plans, so a new one needs only its weights copied. Making a plan does
not need PyTorch.
"""

import math

import msgspec
import numpy as np
import onnx
from numpy.typing import DTypeLike

from kifumill_core.network.onnx.editing import with_outputs
from kifumill_core.network.onnx.feeding import input_batches
from kifumill_core.network.onnx.fusion import fuse
from kifumill_core.network.onnx.intake import INPUTS, ModelSpec, new_session
from kifumill_core.network.onnx.levels import boards_to_level, exact_constants, in_levels
from kifumill_core.network.onnx.model_file import WeightFiles
from kifumill_core.network.onnx.program import Step, host_tensors, read_program
from kifumill_core.shogi.leaves import BOARD_PLANES
from kifumill_core.system.errors import KifumillError

_ALIGNMENT = 128
"""Each weight starts at a multiple of this many numbers, as cuDNN's fastest kernels need."""


class Plan(msgspec.Struct, frozen=True):
    """A model's steps, and where its weights lie in one flat array."""

    spec: ModelSpec
    steps: list[Step]
    planes: tuple[int, int]
    """The channels that the steps take for `input1` and `input2`, padding included."""
    on_host: dict[str, tuple[str, list[int], list[bool | int | float]]]
    """The type, shape and flat values of each constant that is no weight, such as an index."""
    weights: dict[str, tuple[int, list[int]]]
    """Each weight's start in the flat array, and its shape. Four axes lie channels last."""
    types: dict[str, str]
    """Of the weights whose bytes are not of the flat array's own type."""
    size: int
    """Of the flat array."""


def convert_for_torch(
    model: onnx.ModelProto,
    spec: ModelSpec,
    precision: str,
    calibration: np.ndarray | None = None,
    files: WeightFiles | None = None,
) -> tuple[Plan, np.ndarray]:
    """Raises if the model has an operator that the evaluator lacks, or no trunk for int8.

    `calibration` holds packed positions, (rows, FEATURE_BYTES), from which int8 takes its ranges.
    """
    program = fuse(read_program(model, files=files))
    board, hands = (
        _planes(name, declared, *program)
        for name, declared in zip(INPUTS, (BOARD_PLANES, spec.hand_planes), strict=True)
    )
    if precision == "int8":
        assert calibration is not None
        if not (boards := boards_to_level(program)):
            raise KifumillError("it has no trunk of convolutions with ReLU, in multiples of 32")
        program = in_levels(program, _largest_values(model, spec, boards, calibration, files))
    floats = np.float32 if precision in ("fp32", "tf32") else np.float16
    types = {name: program.constants[name].dtype.name for name in sorted(exact_constants(program))}
    is_for_host = host_tensors(program) - types.keys()
    on_host, places, size = {}, {}, 0
    for name, array in program.constants.items():
        if name in is_for_host:
            on_host[name] = array.dtype.name, list(array.shape), array.ravel().tolist()
        else:
            places[name] = size, list(array.shape)
            length = array.size * np.dtype(types.get(name, floats)).itemsize / floats().itemsize
            size += math.ceil(length / _ALIGNMENT) * _ALIGNMENT
    plan = Plan(spec, program.steps, (board, hands), on_host, places, types, size)
    return plan, _flat_weights(plan, program.constants, floats)


def _largest_values(
    model: onnx.ModelProto,
    spec: ModelSpec,
    tensors: list[str],
    features: np.ndarray,
    files: WeightFiles | None,
) -> dict[str, float]:
    """Of each of these tensors, which come out of a ReLU, on the positions in `features`."""
    session = new_session(with_outputs(model, tensors), threads=0 if files else 1, files=files)
    tops = np.zeros(len(tensors))
    for inputs in input_batches(spec, features):
        tops = np.maximum(tops, [tensor.max() for tensor in session.run(tensors, inputs)])
    if not np.isfinite(tops).all():
        raise KifumillError("its trunk overflows")
    return dict(zip(tensors, tops.tolist(), strict=True))


def _flat_weights(plan: Plan, constants: dict[str, np.ndarray], floats: DTypeLike) -> np.ndarray:
    """It takes each weight out of `constants` as it goes, so that none is held twice for long."""
    flat = np.zeros(plan.size, floats)
    for name, (start, _) in plan.weights.items():
        array = constants.pop(name)
        array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        target = flat[start:].view(plan.types.get(name, floats))[: array.size]
        with np.errstate(over="ignore"):  # see `has_finite_filters`
            target.reshape(array.shape)[...] = array
    return flat


def has_finite_filters(plan: Plan, flat: np.ndarray) -> bool:
    """False if a convolution's weights have overflowed, which cuDNN's ReLU could hide."""
    names = (name for step in plan.steps if step.op == "FusedConv" for name in step.inputs[1:3])
    places = (plan.weights[name] for name in names)
    return all(np.isfinite(flat[start:][: math.prod(shape)]).all() for start, shape in places)


def _planes(name: str, declared: int, steps: list[Step], constants: dict[str, np.ndarray]) -> int:
    """An input that only padded convolutions read is unpacked with its padding."""
    wanted = {
        constants[step.inputs[1]].shape[1]
        if step.op == "FusedConv" and name not in step.inputs[1:]
        else declared
        for step in steps
        if name in step.inputs
    }
    return wanted.pop() if len(wanted) == 1 else declared
