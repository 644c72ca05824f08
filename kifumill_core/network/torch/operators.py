"""ONNX's operators in PyTorch. Each takes a step's inputs in order and its attributes by name.

An input that was left out is None. Those in `LISTS` arrive as Python numbers: older opsets gave
them as attributes of the same names.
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

LISTS = {
    "ConstantOfShape": {0},
    "Slice": {1, 2, 3, 4},
    **{op: {1} for op in ("Expand", "Reshape", "Split", "Squeeze", "Unsqueeze")},
    **{op: {1} for op in ("ReduceMax", "ReduceMean", "ReduceSum")},
}
_INTEGER_TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
Integers = list[int] | None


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


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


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


def _softmax(x: Tensor, axis: int = -1, to_the_end: int = 0) -> Tensor:
    return _flatten(x, axis).softmax(1).reshape(x.shape) if to_the_end else x.softmax(axis)


def _split(x: Tensor, split: Integers = None, *, outputs: int, axis: int = 0, **_: Any) -> Any:
    return tuple(x.split(split, axis) if split else x.chunk(outputs, axis))


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.ndim + len(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in axes), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "BatchNormalization": _norm,
    "Cast": _cast,
    "Chance": lambda x: x.float().sigmoid().reshape(-1, 1),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": lambda shape, value: value.reshape(()).expand(shape),
    "Conv": _convolve,
    "Div": _divide,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LSTM": _lstm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Logit": lambda x: x.float().logit(1e-6),
    "MatMul": operator.matmul,
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "ReduceMax": _reducer(torch.amax),
    "ReduceMean": _reducer(torch.mean),
    "ReduceSum": _reducer(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sub": operator.sub,
    "Swish": lambda x, **_: functional.silu(x),
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
