"""Arithmetic: what a network costs, and what a device gives on one large matrix product."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
from threadpoolctl import threadpool_limits

from kifumill.bench.timing import calls_per_second
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice, Precision
from kifumill_core.network.description import HEADS, describe
from kifumill_core.network.layers import SQUARES, Attention, Dense, Means, SquareBias
from kifumill_core.shogi.leaves import HISTORY_PLIES
from kifumill_core.system.cuda import torch_installed

_CPU_SIDE, _GPU_SIDE = 1024, 8192
_PRODUCTS_A_WAIT = 10
_SECONDS = 0.5


def flops_a_position(network: NetworkSettings) -> int:
    """A multiply and an add for each use of a weight, as direct convolutions take.

    Attention has two products for each pair of squares. Biases, norms and softmax are not counted.
    """
    uses = 2 * 4 * network.history_units**2 * HISTORY_PLIES  # two matrices for each gate
    for layer in describe(network, [head for head in HEADS if head.exported]).layers:
        if isinstance(layer, Attention):
            uses += 2 * SQUARES**2 * layer.outputs
        elif not isinstance(layer, Means | SquareBias):
            uses += math.prod(layer.shape) * (1 if isinstance(layer, Dense) else SQUARES)
        if side := layer.side:
            uses += side.inputs * layer.outputs * (SQUARES if side.rows == "hands" else 1)
    return 2 * uses


def peak_tflops(gpu: int) -> dict[str, float]:
    """By precision. On the CPU it is one core's."""
    random = np.random.default_rng(0)  # a GPU multiplies zeros faster
    if gpu < 0:
        matrix = random.standard_normal((_CPU_SIDE, _CPU_SIDE), np.float32)
        with threadpool_limits(1):
            return {"fp32": _tflops(lambda: matrix @ matrix, _CPU_SIDE, 1)}
    matrix = random.standard_normal((_GPU_SIDE, _GPU_SIDE), np.float32)
    measure = _with_torch if torch_installed(gpu) else _with_cupy
    return {precision: measure(gpu, precision, matrix) for precision in ("fp16", "tf32", "fp32")}


def _with_torch(gpu: int, precision: str, matrix: np.ndarray) -> float:
    import torch

    from generator.evaluators.torch.device import Stream, kernel_choice

    stream, dtype = Stream(gpu), torch.float16 if precision == "fp16" else torch.float32
    with stream.active(), kernel_choice(precision, timed=False):
        on_device = torch.from_numpy(matrix).to(stream.device, dtype)
        return _on_gpu(functools.partial(torch.mm, on_device, on_device), torch.cuda.synchronize)


def _with_cupy(gpu: int, precision: str, matrix: np.ndarray) -> float:
    ChainerDevice.open(gpu)
    device = ChainerDevice(gpu, precision=cast(Precision, precision))
    with device.active():
        on_device = device.xp.asarray(matrix, device.dtype)
        return _on_gpu(lambda: on_device @ on_device, device.xp.cuda.Device(gpu).synchronize)


def _on_gpu(multiply: Callable[[], object], wait: Callable[[], object]) -> float:
    def several() -> None:
        for _ in range(_PRODUCTS_A_WAIT):
            multiply()
        wait()

    return _tflops(several, _GPU_SIDE, _PRODUCTS_A_WAIT)


def _tflops(call: Callable[[], object], side: int, products: int) -> float:
    return 2 * side**3 * products * calls_per_second(call, _SECONDS) / 1e12
