"""The network's forward pass in PyTorch, from packed features."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from kifumill_core.network.description import Network
from kifumill_core.network.layers import (
    BOARD,
    HEAD_CHANNELS,
    HEAD_PARTS,
    MEAN_CENTRE,
    MEAN_SCALE,
    OFFSET_BETWEEN,
    SQUARES,
    Attention,
    Convolution,
    Dense,
    Means,
    Planes,
    SquareBias,
)
from kifumill_core.network.torch.operators import OPERATORS
from kifumill_core.network.torch.planes import unpack_inputs
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON, NORM_PARTS, ONNX_GATES

Tensors = Mapping[str, Tensor]


def run_network(
    network: Network, weights: Tensors, features: Tensor, training: bool
) -> dict[str, Tensor]:
    """Each head's logits of (batch, outputs) by its name. Weights have `model.weights`'s shapes.

    In training, batch norm uses the minibatch's statistics, and updates the running ones in place.
    """
    board, hands, history = unpack_inputs(features, network.hand_planes)
    made = {BOARD: board.float(), "hands": hands.float()}
    if network.history_units:
        made["history"] = _read_history(history, weights)
    for layer, spent in zip(network.layers, network.spent_layers(), strict=True):
        match layer:
            case Convolution():
                made[layer.name] = _convolution(layer, weights, made, training)
            case SquareBias():
                made[layer.name] = _square_bias(made[layer.source], weights[f"{layer.name}/W"])
            case Attention():
                made[layer.name] = _attention(made[layer.source], weights[f"{layer.name}/b"])
            case Means():
                means = made[layer.source].mean((2, 3), dtype=torch.float32)
                made[layer.name] = (means - MEAN_CENTRE) * MEAN_SCALE
            case _:
                made[layer.name] = _rows(layer, weights, made)
        for name in spent:
            del made[name]
    return {head.name: made[last] for head, last in network.outputs}


def _convolve(board: Tensor, kernel: Tensor) -> Tensor:
    if kernel.ndim == 2:
        return (board.permute(0, 2, 3, 1) @ kernel).permute(0, 3, 1, 2)
    return functional.conv2d(board, kernel.permute(3, 2, 0, 1), padding=1)


def _convolution(layer: Convolution, weights: Tensors, made: Tensors, training: bool) -> Tensor:
    source = made[layer.source]
    board = _convolve(source, weights[f"{layer.name}/W"])
    if side := layer.side:
        rows = source.mean((2, 3)) if side.rows == "mean" else made[side.rows]
        board = board + (rows @ weights[side.matrix])[:, :, None, None]
    gamma, beta, mean, variance = (weights[f"{layer.name}/{part}"] for part in NORM_PARTS)
    board = functional.batch_norm(
        board, mean, variance, gamma, beta, training, 1 - NORM_DECAY, NORM_EPSILON
    )
    if layer.skip:
        board.add_(made[layer.skip])
    return board.relu_() if layer.relu else board


def _square_bias(board: Tensor, biases: Tensor) -> Tensor:
    return board + biases.T.unflatten(1, (9, 9)).to(board.dtype)


@functools.cache
def _offsets_on(device: torch.device) -> Tensor:
    """Uploaded once, so that no step waits for the copy."""
    return torch.tensor(OFFSET_BETWEEN.ravel(), device=device)


def _attention(board: Tensor, biases: Tensor) -> Tensor:
    rows, heads = len(board), biases.shape[1]
    squares = board.permute(0, 2, 3, 1).reshape(rows, SQUARES, heads, HEAD_PARTS, HEAD_CHANNELS)
    queries, keys, values, gates = (part.transpose(1, 2) for part in squares.unbind(3))
    bias = biases.T.index_select(1, _offsets_on(board.device)).view(1, heads, SQUARES, SQUARES)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
    return (mixed * gates.sigmoid()).transpose(1, 2).reshape(rows, 9, 9, -1).permute(0, 3, 1, 2)


def _rows(layer: Planes | Dense, weights: Tensors, made: Tensors) -> Tensor:
    source, matrix = made[layer.source], weights[f"{layer.name}/W"]
    if isinstance(layer, Planes):
        rows = _convolve(source, matrix).flatten(1)
    else:
        rows = source.flatten(1) @ matrix
    rows = rows + weights[f"{layer.name}/b"]
    if side := layer.side:
        rows = rows + made[side.rows] @ weights[side.matrix]
    return rows.relu() if isinstance(layer, Dense) and layer.relu else rows


def _read_history(history: Tensor, weights: Tensors) -> Tensor:
    """The LSTM's last state, in float32. Moves come newest first, so it runs in reverse."""

    def by_onnx_gates(gates: Tensor) -> Tensor:
        return torch.cat([gates[gate] for gate in ONNX_GATES])[None]

    with torch.autocast(history.device.type, enabled=False):
        moves = OPERATORS["Gather"](weights["history/moves"], history.T)
        matrices = (by_onnx_gates(weights[f"history/{part}"]) for part in "WR")
        biases = torch.cat([by_onnx_gates(half) for half in weights["history/b"].chunk(2)], 1)
        lengths = (history > 0).sum(1)
        return OPERATORS["LSTM"](moves, *matrices, biases, lengths, direction="reverse")[1][0]
