"""A plan as one PyTorch function, from packed bits to the legal moves' logits."""

import math

import numpy as np
import torch
from torch import Tensor

from generator.evaluators.host import Buffers, move_capacity
from generator.evaluators.torch.plan import Plan
from generator.evaluators.wrapper import plane_bits
from kifumill_core.network.onnx.intake import HISTORY, INPUTS
from kifumill_core.network.torch.convolution import Convolver
from kifumill_core.network.torch.graph import TorchGraph
from kifumill_core.shogi.leaves import HISTORY_OFFSET


class TorchNetwork:
    """Its weights are views of `flat`, whose device and type it takes, so they change with it."""

    def __init__(self, plan: Plan, flat: Tensor, convolver: Convolver) -> None:
        constants = {
            name: torch.from_numpy(np.array(values, dtype).reshape(shape))
            for name, (dtype, shape, values) in plan.on_host.items()
        }
        for name, (start, shape) in plan.weights.items():
            dtype = getattr(torch, plan.types[name]) if name in plan.types else flat.dtype
            constants[name] = _view(flat[start:].view(dtype), shape)
        self._graph = TorchGraph(plan.steps, constants, flat.dtype, convolver)
        self.flat, self._reads_history = flat, plan.spec.reads_history
        self._convolver = convolver
        self._shifts = torch.arange(8, dtype=torch.uint8, device=flat.device)
        self._bits = [
            torch.from_numpy(_channels_last(bits, planes)).to(flat.device)
            for bits, planes in zip(plane_bits(plan.spec.hand_planes), plan.planes, strict=True)
        ]

    def run(self, buffers: Buffers, rows: int) -> None:
        """Answer the first `rows` rows. On a GPU this only queues the copies and the kernels."""

        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.flat.device, non_blocking=True)

        moves = upload(buffers.moves[: move_capacity(rows)])
        inputs = self._unpack(upload(buffers.features[:rows]))
        if self._reads_history:
            inputs[HISTORY] = upload(buffers.history[:rows])
        policy, values = self._graph(inputs)
        values = self._convolver.with_overflows(values.reshape(-1))
        # Past this run's moves lie those of earlier runs, which may have had more rows.
        logits = policy.reshape(-1).index_select(0, moves.clamp(max=policy.numel() - 1))
        for array, answers in ((buffers.logits, logits), (buffers.values, values)):
            torch.from_numpy(array[: len(answers)]).copy_(answers.float(), non_blocking=True)

    def _unpack(self, features: Tensor) -> dict[str, Tensor]:
        bits = (features[:, :HISTORY_OFFSET, None] >> self._shifts) & 1
        bits = bits.flatten(1).to(self.flat.dtype)
        return {
            name: bits.index_select(1, wanted).view(len(bits), 9, 9, -1).permute(0, 3, 1, 2)
            for name, wanted in zip(INPUTS, self._bits, strict=True)
        }


def _view(flat: Tensor, shape: list[int]) -> Tensor:
    part = flat[: math.prod(shape)]
    if len(shape) != 4:
        return part.view(shape)
    return part.view(shape[0], shape[2], shape[3], shape[1]).permute(0, 3, 1, 2)


def _channels_last(bits: np.ndarray, planes: int) -> np.ndarray:
    """Planes of padding repeat the first bit. Their weights are zero."""
    return np.pad(bits.transpose(1, 2, 0), [(0, 0), (0, 0), (0, planes - len(bits))]).ravel()
