"""Rewrites a program for inference, so that a convolution does the work of the steps after it.

    FusedConv(x, W, b, skip)    conv(x, W) + b + skip, then ReLU if `relu`. W and b are padded
                                with zeros to multiples of 8 channels, as tensor cores need.
                                `channels` is the count before that, and `skip` may be left out
    Swish(x)                    x * sigmoid(x)
    Chance(x)                   the value's sigmoid as a column, in float32 at any precision

Batch norm is folded into the weights, so a fused program cannot be trained.
"""

from collections import Counter

import numpy as np

from kifumill_core.network.onnx.attention import with_attention
from kifumill_core.network.onnx.intake import OUTPUTS
from kifumill_core.network.onnx.program import Program, Step, pruned
from kifumill_core.network.onnx.value_logit import value_logit

CHANNEL_MULTIPLE = 8


def fuse_for_training(program: Program) -> Program:
    """Only the rewrites that gradients pass through: `Swish`, and those of `attention.py`."""
    program = with_attention(program)
    fusion = _Fusion(program)
    for step in program.steps:
        fusion.take(step, only="Mul")
    return pruned(Program(fusion.steps, fusion.constants))


def fuse(program: Program) -> Program:
    """The same answers in fewer steps, for inference alone."""
    program = with_attention(program)
    fusion = _Fusion(program)
    for step in program.steps:
        fusion.take(Step(step.op, list(step.inputs), list(step.outputs), dict(step.attributes)))
    for step in fusion.steps:
        if step.op == "FusedConv":
            fusion.pad(step)
    return pruned(_with_chance(Program(fusion.steps, fusion.constants)))


def _with_chance(program: Program) -> Program:
    """The value comes straight from its logit. Steps that read the old sigmoid still get that."""
    makers = {name: (step.op, step.inputs) for step in program.steps for name in step.outputs}
    if (logit := value_logit(makers)) is None:
        return program
    value, steps = OUTPUTS[1], []
    for step in program.steps:
        inputs, outputs = (
            [f"{value}:rounded" if name == value else name for name in names]
            for names in (step.inputs, step.outputs)
        )
        steps.append(Step(step.op, inputs, outputs, step.attributes))
    return Program([*steps, Step("Chance", [logit], [value])], program.constants)


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.steps: list[Step] = []
        self.constants = dict(program.constants)
        self._readers = Counter(name for step in program.steps for name in step.inputs)
        self._readers.update(OUTPUTS)
        self._makers: dict[str, Step] = {}

    def take(self, step: Step, only: str = "") -> None:
        """Add a step, or the convolution before it in its place. `only` limits the rewrites."""
        rewrite = {
            "Conv": self._convolution,
            "BatchNormalization": self._norm,
            "Add": self._add,
            "Relu": self._relu,
            "Mul": self._swish,
        }.get(step.op)
        if rewrite and only in ("", step.op) and (merged := rewrite(step)):
            self.steps = [each for each in self.steps if each is not merged]
            merged.outputs, step = step.outputs, merged
        self.steps.append(step)
        self._makers |= dict.fromkeys(step.outputs, step)

    def pad(self, step: Step) -> None:
        """The outputs stay as they are where a skip is added to them."""
        _, kernel, bias, skip = step.inputs
        outputs, inputs = (-count % CHANNEL_MULTIPLE for count in self.constants[kernel].shape[:2])
        outputs *= not skip
        padding = (0, outputs), (0, inputs), (0, 0), (0, 0)
        if outputs or inputs:  # otherwise a large model's kernel stays a view of its file
            self.constants[kernel] = np.pad(self.constants[kernel], padding)
            self.constants[bias] = np.pad(self.constants[bias], padding[0])

    def _open_convolution(self, name: str) -> Step | None:
        """The convolution that makes a tensor, if it has no ReLU yet and only one step reads it."""
        maker = self._makers.get(name)
        if maker and maker.op == "FusedConv" and self._readers[name] == 1:
            return None if maker.attributes["relu"] else maker
        return None

    def _convolution(self, step: Step) -> Step | None:
        source, *weights = filter(None, step.inputs)
        pads = step.attributes.get("pads", [0] * 4)
        if not self.constants.keys() >= set(weights) or step.attributes.get("group", 1) != 1:
            return None
        kernel, *bias = (self.constants[name] for name in weights)
        if kernel.ndim != 4 or pads[:2] != pads[2:]:
            return None
        names = f"{step.outputs[0]}:W", f"{step.outputs[0]}:b"  # its own, since they will change
        self.constants[names[0]] = kernel
        self.constants[names[1]] = bias[0] if bias else np.zeros(len(kernel), np.float32)
        options = {name: step.attributes.get(name, [1, 1]) for name in ("strides", "dilations")}
        options |= {"padding": pads[:2], "channels": len(kernel), "relu": False}
        return Step("FusedConv", [source, *names, ""], step.outputs, options)

    def _norm(self, step: Step) -> Step | None:
        """Also after a sum of convolutions, as in dlshogi's first layer."""
        summed, name = [], step.inputs[0]
        while name:
            if (convolution := self._open_convolution(name)) is None:
                return None
            summed.append(convolution)
            name = convolution.inputs[3]
        if not self.constants.keys() >= set(step.inputs[1:]):
            return None
        gamma, beta, mean, variance = (self.constants[name] for name in step.inputs[1:])
        if any(each.attributes["channels"] != len(gamma) for each in summed):
            return None
        scale = gamma / np.sqrt(variance + step.attributes.get("epsilon", 1e-5))
        for _, kernel, bias, _ in (each.inputs for each in summed):
            self.constants[kernel] = self.constants[kernel] * scale[:, None, None, None]
            self.constants[bias] = self.constants[bias] * scale
        self.constants[summed[0].inputs[2]] += beta - mean * scale
        return summed[0]

    def _add(self, step: Step) -> Step | None:
        """Of two convolutions the larger takes the other as its skip: that may be a pooled bias."""
        choices = [
            (self.constants[convolution.inputs[1]].shape[2:], index, convolution)
            for index, name in enumerate(step.inputs)
            if (convolution := self._open_convolution(name)) and not convolution.inputs[3]
        ]
        if not choices:
            return None
        _, index, convolution = max(choices, key=lambda choice: (choice[0], -choice[1]))
        convolution.inputs[3] = step.inputs[1 - index]
        return convolution

    def _relu(self, step: Step) -> Step | None:
        if convolution := self._open_convolution(step.inputs[0]):
            convolution.attributes["relu"] = True
        return convolution

    def _swish(self, step: Step) -> Step | None:
        for source, gate in (step.inputs, step.inputs[::-1]):
            maker = self._makers.get(gate)
            if maker and maker.op == "Sigmoid" and maker.inputs == [source]:
                return Step("Swish", [source], step.outputs)
        return None
