"""Runs a program's steps in PyTorch, on the CPU or a GPU.

Shapes and axes are small integer tensors that stay on the host, so a run never waits for a device
and can be captured as a CUDA graph. Gradients pass through any program that is not fused.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kifumill_core.network.onnx.intake import OUTPUTS
from kifumill_core.network.onnx.program import LISTS, Step
from kifumill_core.network.torch.convolution import Convolver
from kifumill_core.network.torch.operators import OPERATORS


class TorchGraph:
    """Runs a model's steps with PyTorch."""

    def __init__(
        self,
        steps: Sequence[Step],
        constants: Mapping[str, Tensor],
        floats: torch.dtype = torch.float32,
        convolver: Convolver | None = None,
    ) -> None:
        """Weights are of type `floats`, on the device. `host_tensors` are on the host."""
        self._steps, self._constants, self._floats = steps, constants, floats
        convolver = convolver or Convolver()
        operators = OPERATORS.copy()
        operators["FusedConv"], operators["LevelConv"] = convolver, convolver.in_levels
        self._calls = [_call(operators[step.op], step, floats) for step in steps]
        last_reader = {name: index for index, step in enumerate(steps) for name in step.inputs}
        self._spent = [
            {name for name in step.inputs if last_reader[name] == index} - {"", *OUTPUTS}
            for index, step in enumerate(steps)
        ]
        self._uploaded: dict[tuple[str, str], Tensor] = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """From a model's inputs by name to its logits (rows, 2187) and values (rows, 1)."""
        tensors = {**self._constants, **inputs}
        for step, call, spent in zip(self._steps, self._calls, self._spent, strict=True):
            made = call(*self._operands(step, tensors))
            tensors.update(zip(step.outputs, made if type(made) is tuple else [made], strict=False))
            for name in spent:
                del tensors[name]  # so that its memory, still in the GPU's cache, serves again
        return tensors[OUTPUTS[0]], tensors[OUTPUTS[1]]

    def _operands(self, step: Step, tensors: dict[str, Tensor]) -> list[Any]:
        given = {index: tensors[name] for index, name in enumerate(step.inputs) if name}
        device = next((each.device for each in given.values() if not each.is_cpu), None)
        operands: list[Any] = [None] * len(step.inputs)
        for index, tensor in given.items():
            if index in LISTS.get(step.op, ()):
                operands[index] = tensor.tolist()
            elif device and tensor.is_cpu:
                operands[index] = self._upload(step.inputs[index], tensor, device)
            else:
                operands[index] = tensor
        return operands

    def _upload(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        """Once for each value: a shape differs only with the batch size."""
        key = name, "" if name in self._constants else repr(tensor.tolist())
        if key not in self._uploaded:
            dtype = self._floats if tensor.is_floating_point() else None
            self._uploaded[key] = tensor.to(device, dtype)
        return self._uploaded[key]


def _call(operator: Callable[..., Any], step: Step, floats: torch.dtype) -> Callable[..., Any]:
    context: dict[str, dict[str, Any]] = {op: {"floats": floats} for op in ("Cast", "Range")}
    context["Split"] = {"outputs": len(step.outputs)}
    return functools.partial(operator, **step.attributes, **context.get(step.op, {}))
