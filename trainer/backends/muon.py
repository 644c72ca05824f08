"""Muon, the optimiser of an attention network's blocks, in operations that every library shares.

It steps along the momentum with all its singular values made about equal (Jordan et al., 2024). The
momentum is Adam's first moment, so a checkpoint holds nothing more. A back end takes AdamW's step
for all the weights, and then puts `muon_step` in its place for the matrices of `muon_groups`.
"""

from typing import Any

from kifumill_core.network.description import has_attention, network_of
from kifumill_core.network.layers import Convolution
from trainer.backends.protocol import State

Stack = Any
"""Matrices of one shape as (count, rows, columns), in NumPy, CuPy or PyTorch. A kernel has a row
for each tap of each input."""

_LATEST_SHARE = 0.1
"""Of the latest gradient beside the momentum, as in Nesterov's method: 1 less Adam's first beta."""
_ADAM_SIZE = 0.2
"""The root mean square of AdamW's steps, over the rate. Muon's match it, to share the rate."""
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def muon_groups(state: State) -> list[list[str]]:
    """The weights that Muon trains, grouped by shape, so that a group takes one set of calls."""
    if state.graph or not has_attention(state.weights):
        return []
    groups: dict[tuple[int, ...], list[str]] = {}
    for layer in network_of(state.weights).layers:
        if isinstance(layer, Convolution) and layer.name.startswith("block"):
            groups.setdefault(layer.shape, []).append(f"{layer.name}/W")
    return list(groups.values())


def muon_step(before: Stack, momentum: Stack, gradient: Stack, rate: float, decay: float) -> Stack:
    """The weights after the step. `momentum` has taken in this step's `gradient` already."""
    direction = orthogonalised((1 - _LATEST_SHARE) * momentum + _LATEST_SHARE * gradient)
    size = _ADAM_SIZE * max(before.shape[1:]) ** 0.5
    return (1 - rate * decay) * before - rate * size * direction


def orthogonalised(matrices: Stack) -> Stack:
    """With the same singular vectors, and singular values near 1. Those that are 0 stay so."""
    if matrices.shape[1] > matrices.shape[2]:  # the smaller of the two squares is cheaper
        return orthogonalised(matrices.swapaxes(1, 2)).swapaxes(1, 2)
    norms = (matrices * matrices).sum((1, 2)) ** 0.5
    matrices = matrices / (norms[:, None, None] + 1e-12)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        square = matrices @ matrices.swapaxes(1, 2)
        matrices = linear * matrices + (cubic * square + quintic * (square @ square)) @ matrices
    return matrices
