"""A model as the PyTorch evaluator takes it: a plan of steps, and its weights in one flat array.

Models of one shape have equal plans, so a new one needs only its weights copied. Making a plan does
not need PyTorch.
"""

import math

import msgspec
import numpy as np
import onnx

from kifumill_core.model.fusion import fuse
from kifumill_core.model.intake import INPUTS, ModelSpec
from kifumill_core.model.program import Step, read_program
from kifumill_core.shogi.leaves import BOARD_PLANES

_ALIGNMENT = 128
"""Each weight starts at a multiple of this many numbers, as cuDNN's fastest kernels need."""


class Plan(msgspec.Struct, frozen=True):
    """A model's steps, and where its weights lie in one flat array."""

    spec: ModelSpec
    steps: list[Step]
    planes: tuple[int, int]
    """The channels that the steps take for `input1` and `input2`, padding included."""
    integers: dict[str, tuple[str, list[int], list[int]]]
    """The type, shape and flat values of each constant that is no weight: shapes, axes, indices."""
    weights: dict[str, tuple[int, list[int]]]
    """Each weight's start in the flat array, and its shape. Four axes lie channels last."""
    size: int
    """Of the flat array."""


def convert_for_torch(
    model: onnx.ModelProto, spec: ModelSpec, precision: str
) -> tuple[Plan, np.ndarray]:
    """Raises if the model has an operator that the evaluator lacks."""
    steps, constants = fuse(read_program(model))
    integers, places, size = {}, {}, 0
    for name, array in constants.items():
        if array.dtype.kind == "f":
            places[name] = size, list(array.shape)
            size += -(-array.size // _ALIGNMENT) * _ALIGNMENT
        else:
            integers[name] = array.dtype.name, list(array.shape), array.ravel().tolist()
    flat = np.zeros(size, np.float16 if precision == "fp16" else np.float32)
    for name, (start, shape) in places.items():
        array = constants[name].transpose(0, 2, 3, 1) if len(shape) == 4 else constants[name]
        with np.errstate(over="ignore"):  # see `has_finite_filters`
            flat[start : start + array.size] = array.ravel()
    board, hands = (
        _planes(name, declared, steps, constants)
        for name, declared in zip(INPUTS, (BOARD_PLANES, spec.hand_planes), strict=True)
    )
    return Plan(spec, steps, (board, hands), integers, places, size), flat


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
