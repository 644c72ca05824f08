"""Attention and the norms that go with it, as operators of the kind in `operators.py`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *_: None,
    **options: Any,
) -> Tensor:
    """ONNX's own. Each is (batch, heads, squares, depth), or (batch, squares, heads x depth)."""
    has_heads = query.ndim == 4
    if not has_heads:
        heads = options["q_num_heads"], options["kv_num_heads"], options["kv_num_heads"]
        query, keys, values = (
            each.unflatten(2, (count, -1)).transpose(1, 2)
            for each, count in zip((query, keys, values), heads, strict=True)
        )
    if (shared := query.shape[1] // keys.shape[1]) > 1:
        keys, values = (each.repeat_interleave(shared, 1) for each in (keys, values))
    result = _attend(query, keys, values, mask, options.get("scale"))
    return result if has_heads else result.transpose(1, 2).flatten(2)


def fits_one_call(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> bool:
    """Whether a `FusedAttention` has the usual shapes, in which only the bias is broadcast."""
    if query.ndim < 3 or not query.shape[:-2] == keys.shape[:-2] == values.shape[:-2]:
        return False
    scores = (*query.shape[:-1], keys.shape[-1])
    return bias is None or torch.broadcast_shapes(bias.shape, scores) == scores


def in_one_call(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """A `FusedAttention` that `fits_one_call`."""
    return _attend(query, keys.mT, values, bias, 1.0)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float | None
) -> Tensor:
    """PyTorch's fused kernels want the last axes dense, and a bias with all the scores' axes."""
    if bias is not None:
        bias = bias[(None,) * (query.ndim - bias.ndim)]
        bias = bias.expand(*bias.shape[:-2], query.shape[-2], keys.shape[-2]).contiguous()
    query, keys, values = (each.contiguous() for each in (query, keys, values))
    return functional.scaled_dot_product_attention(query, keys, values, bias, scale=scale)


def layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None = None, *, axis: int = -1, **options: Any
) -> Tensor:
    """Over every axis from `axis` on."""
    shape, epsilon = x.shape[axis:], options.get("epsilon", 1e-5)
    if gamma.shape == shape and (beta is None or beta.shape == shape):
        return functional.layer_norm(x, shape, gamma, beta, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon) * gamma
    return y if beta is None else y + beta


def rms_norm(x: Tensor, gamma: Tensor, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    """Over every axis from `axis` on."""
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon) * gamma


def unit_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Over that one axis, and with no weights."""
    return functional.rms_norm(x.movedim(axis, -1), [x.shape[axis]], eps=epsilon).movedim(-1, axis)


def group_norm(x: Tensor, gamma: Tensor, beta: Tensor, **options: Any) -> Tensor:
    """Without `num_groups` it is an instance norm. Before opset 21 a group shared its weights."""
    channels = x.shape[1]
    if len(gamma) != channels:
        gamma, beta = (each.repeat_interleave(channels // len(each)) for each in (gamma, beta))
    groups, epsilon = options.get("num_groups", channels), options.get("epsilon", 1e-5)
    return torch.group_norm(x, groups, gamma, beta, epsilon)
