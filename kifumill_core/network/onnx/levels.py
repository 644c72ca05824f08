"""Rewrites a fused program so that its trunk multiplies 8-bit integers, for a GPU.

A board that comes out of a ReLU is cut into 256 *levels*, from 0 to the largest value that it was
seen to take, and these are stored as -128 to 127. Skip connections, pooling and the heads go on
reading it in float, so rounding does not build up along the trunk.

    LevelConv(x, W, b, skip, scales, gain) -> (y, levels)

is a `FusedConv` with more at either end. With `scales`, x is levels and W is integers, each output
channel's sum is multiplied by its scale, and b has a row for each square. With `gain`, it also
gives the levels of y. It gives y itself only if `floats` is set.
"""

from collections.abc import Mapping

import numpy as np

from kifumill_core.network.onnx.intake import OUTPUTS
from kifumill_core.network.onnx.program import Program, Step

_LEVELS, _MIDDLE, _LARGEST_WEIGHT = 255, 128, 127
_CHANNEL_MULTIPLE = 32
"""The least depth of an integer product on the tensor cores."""


def boards_to_level(program: Program) -> list[str]:
    """Those that one convolution's ReLU gives, and a 3x3 convolution reads."""
    made = {
        step.outputs[0]
        for step in program.steps
        if _side(step, program)
        and step.attributes["relu"]
        and step.attributes["channels"] % _CHANNEL_MULTIPLE == 0
    }
    read = {step.inputs[0] for step in program.steps if _side(step, program) == 3}
    return sorted(made & read)


def in_levels(program: Program, largest: Mapping[str, float]) -> Program:
    """`largest` has the top of the range of each of `boards_to_level`."""
    constants, steps = dict(program.constants), []
    gains = {name: _LEVELS / (top or 1.0) for name, top in largest.items()}
    for step in program.steps:
        takes = _side(step, program) == 3 and step.inputs[0] in gains
        if not (takes or step.outputs[0] in gains):
            steps.append(step)
            continue
        (x, kernel, bias, skip), y = step.inputs, step.outputs[0]
        scales, gain, levels = f"{y}:scales" * takes, "", ""
        if takes:
            integers = _integers(constants[kernel], constants[bias], gains[x])
            constants[kernel], constants[bias], constants[scales] = integers
            x = f"{x}:levels"
        if y in gains:
            gain, levels = f"{y}:gain", f"{y}:levels"
            constants[gain] = np.array([gains[y]], np.float32)
        inputs = [x, kernel, bias, skip, scales, gain]
        steps.append(Step("LevelConv", inputs, [y, levels], dict(step.attributes)))
    read = {*OUTPUTS, *(name for step in steps for name in step.inputs)}
    for step in steps:
        if step.op == "LevelConv":
            step.attributes["floats"] = step.outputs[0] in read
    return Program(steps, constants)


def exact_constants(program: Program) -> set[str]:
    """Those that must keep their own type, whatever the precision of the rest."""
    names = set()
    for step in program.steps:
        if step.op == "LevelConv":
            _, kernel, bias, _, scales, gain = step.inputs
            names.update([gain, *((kernel, bias, scales) if scales else ())])
    return names - {""}


def _side(step: Step, program: Program) -> int:
    """1 or 3 for a convolution of that size which keeps the board as it is, and otherwise 0."""
    if step.op != "FusedConv":
        return 0
    _, inputs, *sides = program.constants[step.inputs[1]].shape
    form = sides, *(step.attributes[name] for name in ("padding", "strides", "dilations"))
    kept = (side for side in (1, 3) if form == ([side] * 2, [side // 2] * 2, [1, 1], [1, 1]))
    return next(kept, 0) if inputs % 16 == 0 else 0


def _integers(kernel: np.ndarray, bias: np.ndarray, gain: float) -> tuple[np.ndarray, ...]:
    """The kernel in int8, a bias of (9, 9, outputs), and the scales of (outputs,)."""
    units = np.abs(kernel).max(axis=(1, 2, 3)) / _LARGEST_WEIGHT
    units[units == 0] = 1
    integers = np.rint(kernel / units[:, None, None, None]).astype(np.int8)
    # Each stored level is short by `_MIDDLE`, but only the neighbours on the board are read.
    neighbours = np.arange(9)[:, None] + np.arange(-1, 2)
    on_board = (neighbours >= 0) & (neighbours < 9)
    reached = np.einsum("fa,rb,oab->fro", on_board, on_board, integers.sum(1, dtype=np.int64))
    scales = units.astype(np.float64) / gain
    biases = bias + _MIDDLE * reached * scales
    return integers, biases.astype(np.float32), scales.astype(np.float32)
