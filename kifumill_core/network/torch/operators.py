"""ONNX's operators in PyTorch. Each takes a step's inputs in order and its attributes by name.

An input that was left out is None. Those in `program.LISTS` arrive as Python numbers: older opsets
gave them as attributes of the same names.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from kifumill_core.network.torch import attention

_INTEGER_TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
Integers = list[int] | None


def _average_pool(x: Tensor, kernel_shape: list[int], **options: Any) -> Tensor:
    flags = (bool(options.get(name)) for name in ("ceil_mode", "count_include_pad"))
    return functional.avg_pool2d(x, kernel_shape, *_strides_and_padding(options), *flags)


def _max_pool(x: Tensor, kernel_shape: list[int], **options: Any) -> Tensor:
    rest = options.get("dilations", 1), bool(options.get("ceil_mode"))
    return functional.max_pool2d(x, kernel_shape, *_strides_and_padding(options), *rest)


def _strides_and_padding(options: dict[str, Any]) -> tuple[list[int], list[int]]:
    return options.get("strides", [1, 1]), options.get("pads", [0, 0])[:2]


def _cast(x: Tensor, *, to: int, floats: torch.dtype, **_: Any) -> Tensor:
    return x.to(_INTEGER_TYPES.get(to, floats))


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    axes = kernel.ndim - 2
    pads = options.get("pads", [0] * 2 * axes)
    padding = pads[:axes]
    if padding != pads[axes:]:
        last_first = [pads[side + axis] for axis in reversed(range(axes)) for side in (0, axes)]
        x, padding = functional.pad(x, last_first), [0] * axes
    strides, dilations = (options.get(name, [1] * axes) for name in ("strides", "dilations"))
    groups = options.get("group", 1)
    return torch.convolution(
        x, kernel, bias, strides, padding, dilations, False, [0] * axes, groups
    )


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), -1)


def _fused_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, softmax: dict[str, int]
) -> Tensor:
    is_along_keys = softmax.get("axis", -1) in (-1, query.ndim - 1)
    if is_along_keys and attention.fits_one_call(query, keys, values, bias):
        return attention.in_one_call(query, keys, values, bias)
    scores = query @ keys
    return _softmax(scores if bias is None else scores + bias, **softmax) @ values


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> Tensor:
    a, b = a.T if options.get("transA") else a, b.T if options.get("transB") else b
    alpha, beta = options.get("alpha", 1.0), options.get("beta", 1.0)
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _lstm(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_state: Tensor | None = None,
    first_cell: Tensor | None = None,
    *_: None,
    direction: str = "forward",
    **__: Any,
) -> tuple[Tensor, ...]:
    """Masked, not packed: packing would need the lengths on the host."""
    zeros, sides = x.new_zeros(x.shape[1], recurrent.shape[2]), []
    for side in range(len(weights)):
        state, cell = (
            zeros if first is None else first[side] for first in (first_state, first_cell)
        )
        bias = None if biases is None else biases[side].reshape(2, -1).sum(0)
        from_inputs, states = functional.linear(x, weights[side], bias), [zeros] * len(x)
        for time in range(len(x))[:: -1 if direction == "reverse" or side else 1]:
            gates = torch.addmm(from_inputs[time], state, recurrent[side].T)
            enter, leave, keep, _ = gates.sigmoid().chunk(4, 1)
            new_cell = keep * cell + enter * gates.chunk(4, 1)[3].tanh()
            states[time] = new_state = leave * new_cell.tanh()
            if lengths is not None:
                live = (lengths > time)[:, None]
                states[time] = new_state * live
                new_state, new_cell = new_state.where(live, state), new_cell.where(live, cell)
            state, cell = new_state, new_cell
        sides.append((torch.stack(states), state, cell))
    every, last, cells = zip(*sides, strict=True)
    return torch.stack(every, 1), torch.stack(last), torch.stack(cells)


def _norm(x: Tensor, gamma: Tensor, beta: Tensor, *statistics: Tensor, **options: Any) -> Tensor:
    mean, variance = (each.detach() for each in statistics)
    training, momentum = bool(options.get("training_mode")), 1 - options.get("momentum", 0.9)
    epsilon = options.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, variance, gamma, beta, training, momentum, epsilon)


def _pad(
    x: Tensor, pads: list[int], value: Any = None, axes: Integers = None, mode: str = "constant"
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    sides = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    last_first = [side for axis in reversed(range(x.ndim)) for side in sides.get(axis, (0, 0))]
    if mode != "constant":  # PyTorch takes no batch or channels here
        return functional.pad(x, last_first[: max(2, 2 * x.ndim - 4)], _PAD_MODES[mode])
    return functional.pad(x, last_first, value=value[0] if isinstance(value, list) else value)


def _range(start: float, limit: float, delta: float, *, floats: torch.dtype) -> Tensor:
    numbers = torch.arange(start, limit, delta)
    return numbers.to(floats) if numbers.is_floating_point() else numbers


def _reducer(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(
        x: Tensor, axes: Integers = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return reduce(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return apply


def _reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[n] for n, size in enumerate(shape)])


def _slice(
    x: Tensor, starts: list[int], ends: list[int], axes: Integers = None, steps: Integers = None
) -> Tensor:
    for index, axis in enumerate(axes or range(len(starts))):
        wanted = slice(starts[index], ends[index], steps[index] if steps else 1)
        start, end, step = wanted.indices(x.shape[axis])
        if step < 0:
            last = x.shape[axis] - 1
            x, start, end, step = x.flip(axis), last - start, last - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _selu(x: Tensor, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * functional.elu(x, alpha)


def _softmax(x: Tensor, axis: int = -1, to_the_end: int = 0, kind: Any = torch.softmax) -> Tensor:
    return kind(_flatten(x, axis), 1).reshape(x.shape) if to_the_end else kind(x, axis)


def _split(x: Tensor, split: Integers = None, *, outputs: int, axis: int = 0, **_: Any) -> Any:
    return tuple(x.split(split, axis) if split else x.chunk(outputs, axis))


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.ndim + len(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in axes), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": operator.add,
    "And": operator.and_,
    "Attention": attention.attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _norm,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Chance": lambda x: x.float().sigmoid().reshape(-1, 1),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": lambda shape, value: value.reshape(()).expand(shape),
    "Conv": _convolve,
    "Cos": torch.cos,
    "Div": _divide,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Elu": functional.elu,
    "Equal": operator.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Floor": torch.floor,
    "FusedAttention": _fused_attention,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices, **_: x[indices.unbind(-1)],
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "GroupNormalization": attention.group_norm,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": attention.group_norm,
    "IsNaN": torch.isnan,
    "LSTM": _lstm,
    "LayerNormalization": attention.layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": torch.log,
    "LogSoftmax": functools.partial(_softmax, kind=torch.log_softmax),
    "Logit": lambda x: x.float().logit(1e-6),
    "MatMul": operator.matmul,
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mod": lambda x, y, fmod=0: x.fmod(y) if fmod else x % y,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": torch.logical_not,
    "Or": operator.or_,
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Pad": _pad,
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "RMSNormalization": attention.rms_norm,
    "Range": _range,
    "Reciprocal": torch.reciprocal,
    "ReduceL2": _reducer(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep)),
    "ReduceMax": _reducer(torch.amax),
    "ReduceMean": _reducer(torch.mean),
    "ReduceMin": _reducer(torch.amin),
    "ReduceSum": _reducer(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Selu": _selu,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sub": operator.sub,
    "Sum": lambda *parts: functools.reduce(operator.add, parts),
    "Swish": lambda x, **_: functional.silu(x),
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "UnitRms": attention.unit_rms,
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
