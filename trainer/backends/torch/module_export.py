"""Traces a user's module into an ONNX graph that takes the module's tensors as inputs.

It uses PyTorch's TorchScript exporter. The newer one needs another package, and its optimiser folds
and renames tensors.
"""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx import symbolic_helper

from kifumill_core.network.onnx.intake import INPUTS, OUTPUTS

_OPSET = 17
"""The first with LayerNormalization."""


class Playing(nn.Module):
    """The module as a model has it: the value is a chance to win of (rows, 1)."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module  # this name is `module_models.PREFIX`

    def forward(self, board: Tensor, hands: Tensor) -> tuple[Tensor, Tensor]:
        policy, value = self.module(board, hands)
        return policy, (value if value.ndim == 2 else value[:, None]).sigmoid()


def traced(module: nn.Module, inputs: tuple[Tensor, Tensor]) -> bytes:
    """For any batch size. The tracer's warnings are dropped, since the result is checked."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), _exportable_operators(), _no_printing():
        torch.onnx.export(
            Playing(module).eval(),
            inputs,
            file,
            input_names=INPUTS,
            output_names=OUTPUTS,
            dynamic_axes={name: {0: "batch"} for name in (*INPUTS, *OUTPUTS)},
            opset_version=_OPSET,
            export_params=False,
            keep_initializers_as_inputs=True,  # or tensors that happen to be equal are merged
            do_constant_folding=False,
            dynamo=False,
        )
    return file.getvalue()


@contextmanager
def _exportable_operators() -> Iterator[None]:
    """The exporter knows neither RMS norm nor the fused kernels of `nn.Transformer`'s layers."""
    torch.onnx.register_custom_op_symbolic("aten::rms_norm", _rms_norm, _OPSET)
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


@contextmanager
def _no_printing() -> Iterator[None]:
    """When the exporter fails, its C++ prints the whole graph, and no option prevents that."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@symbolic_helper.parse_args("v", "is", "v", "f")
def _rms_norm(graph: Any, rows: Any, shape: list[int], scale: Any, epsilon: float | None) -> Any:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    mean = graph.op("ReduceMean", graph.op("Mul", rows, rows), axes_i=list(range(-len(shape), 0)))
    padded = graph.op("Add", mean, graph.op("Constant", value_t=torch.tensor(epsilon)))
    normed = graph.op("Div", rows, graph.op("Sqrt", padded))
    return normed if scale.node().mustBeNone() else graph.op("Mul", normed, scale)
