"""`FusedConv` in PyTorch: on a GPU one call of cuDNN, and otherwise its plain twin.

The fused calls are private to PyTorch, and one of them hands cuDNN uninitialised memory with a
weight of 0. So each shape's call is first compared with the twin, on memory full of NaN.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Geometry = tuple[list[int], list[int], list[int]]
"""Strides, padding and dilations."""
Way = Callable[[Tensor, Tensor, Tensor, Tensor | None, Geometry], Tensor]
"""relu(conv(x, kernel) + bias + skip). The skip has the result's shape."""

_TOLERANCE = 0.02
"""Of the largest output. A wrong kernel is far further out than fp16's rounding."""

log = logging.getLogger(__name__)


def plain(x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry) -> Tensor:
    """relu(convolution + bias + skip) on (batch, channels, 9, 9), as separate operations."""
    y = functional.conv2d(x, kernel, bias, *how)
    return (y if skip is None else y + skip).relu_()


def by_cudnn(x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry) -> Tensor:
    """The same as `plain`, in one call of cuDNN."""
    if skip is None:
        return torch.cudnn_convolution_relu(x, kernel, bias, *how, 1)
    skip = skip.expand(_shape(x, kernel, how)).contiguous(memory_format=torch.channels_last)
    return torch.cudnn_convolution_add_relu(x, kernel, skip, 1.0, bias, *how, 1)


def by_cudnn_on_zeros(
    x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry
) -> Tensor:
    """The same as `by_cudnn`, with zeros in place of a missing skip."""
    return by_cudnn(x, kernel, bias, x.new_zeros(()) if skip is None else skip, how)


class Convolver:
    """Runs `FusedConv` steps. It must meet each shape once before a CUDA graph is captured."""

    def __init__(self, ways: tuple[Way, ...] = ()) -> None:
        """`ways` are tried in order, and `plain` serves where none agrees with it."""
        self._ways = ways
        self.chosen: dict[object, Way] = {}

    def __call__(
        self, x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, **options: Any
    ) -> Tensor:
        how = options["strides"], options["padding"], options["dilations"]
        if missing := kernel.shape[1] - x.shape[1]:
            x = functional.pad(x, (0, 0, 0, 0, 0, missing))
        x = x.contiguous(memory_format=torch.channels_last)
        if options["relu"] and (skip is None or _spreads_over(skip, _shape(x, kernel, how))):
            y = self._way(x, kernel, bias, skip, how)(x, kernel, bias, skip, how)
            return y[:, : options["channels"]]
        y = functional.conv2d(x, kernel, bias, *how)[:, : options["channels"]]
        y = y if skip is None else y + skip
        return y.relu() if options["relu"] else y

    def _way(
        self, x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry
    ) -> Way:
        key = x.shape, kernel.shape, None if skip is None else skip.shape, repr(how)
        if self._ways and key not in self.chosen:
            noise = torch.Generator().manual_seed(0)  # a GPU's generator forbids other captures
            sample = [
                None if each is None else _noise_like(each, noise)
                for each in (x, kernel, bias, skip)
            ]
            self.chosen[key] = next((way for way in self._ways if _agrees(way, sample, how)), plain)
            if self.chosen[key] is plain:
                log.warning("cuDNN's fused convolution fails for %s: it runs unfused", key[:2])
        return self.chosen.get(key, plain)


def _shape(x: Tensor, kernel: Tensor, how: Geometry) -> list[int]:
    sides = zip(x.shape[2:], kernel.shape[2:], *how, strict=True)
    board = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in sides]
    return [len(x), len(kernel), *board]


def _spreads_over(skip: Tensor, shape: list[int]) -> bool:
    pairs = zip(reversed(skip.shape), reversed(shape), strict=False)
    return skip.ndim <= len(shape) and all(size in (1, full) for size, full in pairs)


def _noise_like(tensor: Tensor, noise: torch.Generator) -> Tensor:
    return torch.empty_like(tensor).copy_(torch.rand(tensor.shape, generator=noise) - 0.5)


def _agrees(way: Way, sample: list[Any], how: Geometry) -> bool:
    x, kernel, bias, skip = sample
    wanted = plain(x, kernel, bias, skip, how)
    try:
        way(x, kernel, bias, skip, how).fill_(torch.nan)  # the next result gets this memory again
        found = way(x, kernel, bias, skip, how)
    except RuntimeError:  # cuDNN has no such kernel
        return False
    return float((found - wanted).abs().max()) <= _TOLERANCE * float(wanted.max())
