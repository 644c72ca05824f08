"""`FusedConv` in PyTorch: on a GPU one call of cuDNN or Triton, and otherwise its plain twin.

cuDNN's fused calls are private to PyTorch, and one of them hands it uninitialised memory with a
weight of 0. So each shape's call is first compared with the twin, on memory full of NaN.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from kifumill_core.system.errors import is_out_of_memory

Geometry = tuple[list[int], list[int], list[int]]
"""Strides, padding and dilations."""
Way = Callable[[Tensor, Tensor, Tensor, Tensor | None, Geometry, bool], Tensor]
"""conv(x, kernel) + bias + skip, then ReLU if the flag is set. The skip spreads over the result.

It raises NotImplementedError for a convolution that it is not meant for.
"""

_TOLERANCE = 0.02
"""Of the largest output. A wrong kernel is far further out than fp16's rounding."""

log = logging.getLogger(__name__)


class Levels(NamedTuple):
    """What a `LevelConv` has beyond a `FusedConv`. `network/onnx/levels.py` describes them."""

    scales: Tensor | None
    gain: Tensor | None
    floats: bool


def plain(
    x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry, relu: bool
) -> Tensor:
    """The `Way` of separate operations."""
    y = functional.conv2d(x, kernel, bias, *how)
    y = y if skip is None else y + skip
    return y.relu_() if relu else y


def plain_levels(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    how: Geometry,
    relu: bool,
    levels: Levels,
) -> tuple[Tensor | None, Tensor | None]:
    """A `LevelConv` worked out in float: its result in fp16, and that result's levels."""
    y = functional.conv2d(x.float(), kernel.float(), None, *how)
    if levels.scales is None:
        y = y + bias[:, None, None]
    else:
        y = y * levels.scales[:, None, None] + bias.permute(2, 0, 1)
    y = y if skip is None else y + skip
    y = y.relu() if relu else y
    if levels.gain is None:
        return y.half(), None
    steps = (y * levels.gain + 0.5).clamp(max=255).int() - 128
    return y.half() if levels.floats else None, steps.to(torch.int8)


def by_cudnn(
    x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry, relu: bool
) -> Tensor:
    """The same as `plain` in one call of cuDNN, but that its ReLU may turn NaN into 0."""
    if not relu:
        raise NotImplementedError
    if skip is None:
        return torch.cudnn_convolution_relu(x, kernel, bias, *how, 1)
    skip = skip.expand(_shape(x, kernel, how)).contiguous(memory_format=torch.channels_last)
    return torch.cudnn_convolution_add_relu(x, kernel, skip, 1.0, bias, *how, 1)


def by_cudnn_on_zeros(
    x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, how: Geometry, relu: bool
) -> Tensor:
    """The same as `by_cudnn`, with zeros in place of a missing skip."""
    return by_cudnn(x, kernel, bias, x.new_zeros(()) if skip is None else skip, how, relu)


class Convolver:
    """Runs `FusedConv` steps. It must meet each shape once before a CUDA graph is captured.

    An overflow gives infinity, which the next convolution makes NaN, and some of cuDNN's kernels
    then make 0. Whatever goes into one of those is summed, and `with_overflows` must end each run.
    """

    def __init__(self, ways: tuple[Way, ...] = (), with_levels: Any = plain_levels) -> None:
        """`ways` are tried in order, and `plain` serves where none agrees with it."""
        self._ways, self._with_levels = ways, with_levels
        self.chosen: dict[object, Way] = {}
        self._hiding_nan: set[object] = set()
        self._summed, self._sums = WeakIdKeyDictionary(), list[Tensor]()

    def __call__(
        self, x: Tensor, kernel: Tensor, bias: Tensor, skip: Tensor | None, **options: Any
    ) -> Tensor:
        x, how, relu = _fitted(x, kernel), _geometry(options), options["relu"]
        key = x.shape, kernel.shape, None if skip is None else skip.shape, repr(how), relu
        fits = skip is None or _spreads_over(skip, _shape(x, kernel, how))
        if fits and self._ways and key not in self.chosen:
            self._choose(key, [x, kernel, bias, skip], how, relu)
        if key in self._hiding_nan:
            self._watch(x)
            self._watch(skip)
        y = self.chosen.get(key, plain)(x, kernel, bias, skip, how, relu)
        return y if len(kernel) == options["channels"] else y[:, : options["channels"]]

    def in_levels(self, x: Tensor, kernel: Tensor, *operands: Any, **options: Any) -> Any:
        """Runs a `LevelConv` step."""
        bias, skip, scales, gain = operands
        form = _geometry(options), options["relu"], Levels(scales, gain, options["floats"])
        y, levels = self._with_levels(_fitted(x, kernel), kernel, bias, skip, *form)
        return None if y is None else y[:, : options["channels"]], levels

    def with_overflows(self, values: Tensor) -> Tensor:
        """A run's values of (rows,), with NaN for each row whose overflow may have been hidden."""
        sums, self._summed, self._sums = self._sums, WeakIdKeyDictionary(), []
        by_row = [each if len(each) == len(values) else each.sum().expand(1) for each in sums]
        if not by_row:
            return values
        return values + 0 * torch.stack(torch.broadcast_tensors(*by_row)).sum(0)

    def _watch(self, tensor: Tensor | None) -> None:
        if tensor is not None and tensor not in self._summed:
            self._summed[tensor] = True
            axes = (1, 2, 3) if tensor.ndim == 4 else None
            self._sums.append(tensor.sum(axes, dtype=torch.float32).reshape(-1))

    def _choose(self, key: object, operands: list[Any], how: Geometry, relu: bool) -> None:
        noise = torch.Generator().manual_seed(0)  # a GPU's generator forbids other captures
        sample = [None if each is None else _noise_like(each, noise) for each in operands]
        self.chosen[key] = way = _first_to_agree(self._ways, [*sample, how, relu])
        if way in (by_cudnn, by_cudnn_on_zeros) and _hides_nan(way, sample, how):
            self._hiding_nan.add(key)


def convolver_of(convolutions: str) -> Convolver:
    """For a value of `evaluator.convolutions`."""
    if convolutions == "triton":
        from kifumill_core.network.torch.squares import by_triton, levels_by_triton

        return Convolver((by_triton,), levels_by_triton)
    return Convolver((by_cudnn, by_cudnn_on_zeros) if convolutions == "fused" else ())


def _geometry(options: dict[str, Any]) -> Geometry:
    return options["strides"], options["padding"], options["dilations"]


def _fitted(x: Tensor, kernel: Tensor) -> Tensor:
    if missing := kernel.shape[1] - x.shape[1]:
        x = functional.pad(x, (0, 0, 0, 0, 0, missing))
    return x.contiguous(memory_format=torch.channels_last)


def _shape(x: Tensor, kernel: Tensor, how: Geometry) -> list[int]:
    sides = zip(x.shape[2:], kernel.shape[2:], *how, strict=True)
    board = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in sides]
    return [len(x), len(kernel), *board]


def _spreads_over(skip: Tensor, shape: list[int]) -> bool:
    pairs = zip(reversed(skip.shape), reversed(shape), strict=False)
    return skip.ndim <= len(shape) and all(size in (1, full) for size, full in pairs)


def _noise_like(tensor: Tensor, noise: torch.Generator) -> Tensor:
    return torch.empty_like(tensor).copy_(torch.rand(tensor.shape, generator=noise) - 0.5)


def _first_to_agree(ways: tuple[Way, ...], sample: list[Any]) -> Way:
    cause = "it gives other answers"
    for way in ways:
        try:
            way(*sample).fill_(torch.nan)  # the next result gets this memory again
            found = way(*sample)
        except NotImplementedError:
            return plain
        except RuntimeError as error:  # cuDNN has no such kernel, or Triton no C compiler
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            continue
        wanted = plain(*sample)
        if float((found - wanted).abs().max()) <= _TOLERANCE * float(wanted.abs().max()):
            return way
    shapes = " by ".join(str(tuple(each.shape)) for each in sample[:2])
    log.warning("the convolution of %s runs unfused, as %s", shapes, cause)
    return plain


def _hides_nan(way: Way, sample: list[Any], how: Geometry) -> bool:
    x, kernel, bias, skip = sample
    return not way(torch.full_like(x, torch.nan), kernel, bias, skip, how, True).isnan().all()
