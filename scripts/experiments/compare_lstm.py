#!/usr/bin/env python3
"""The network's packed LSTM against a padded and masked one: forward and backward, in Chainer.

Both have the same weights, and their outputs and gradients must agree. Packing saves the steps
that short histories lack, so it is timed on the lengths of whole games and on uniform lengths.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kifumill.bench.learner import filled_window, random_samples
from kifumill.bench.timing import interleaved_rates, median_ratio
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.recurrent import read_history
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.initial import random_weights
from kifumill_core.shogi.leaves import HISTORY_OFFSET, HISTORY_PLIES

_GATES = [2, 0, 1, 3]
"""Chainer's `lstm` takes c, i, f, o."""


def read_padded(history: np.ndarray, tensors: dict[str, Any], xp: Any) -> Any:
    """Every row takes all 16 steps, and a mask keeps its state until its first move."""
    functions = import_chainer().functions
    units = tensors["history/moves"].shape[1]
    from_move, from_state = (
        functions.stack([tensors[name][gate] for gate in _GATES], axis=1).reshape(-1, units)
        for name in ("history/W", "history/R")
    )
    biases = tensors["history/b"][:4] + tensors["history/b"][4:]
    bias = functions.stack([biases[gate] for gate in _GATES], axis=1).reshape(-1)
    oldest_first = xp.asarray(history[:, ::-1].T.astype(np.int32, order="C"))
    moves = functions.separate(functions.embed_id(oldest_first, tensors["history/moves"]))
    cell = state = xp.zeros((len(history), units), np.float32)
    for move, played in zip(moves, oldest_first > 0, strict=True):
        gates = functions.linear(move, from_move, bias) + functions.linear(state, from_state)
        new_cell, new_state = functions.lstm(cell, gates)
        mask = xp.broadcast_to(played[:, None], state.shape)
        cell, state = functions.where(mask, new_cell, cell), functions.where(mask, new_state, state)
    return state


def one_pass(
    reader: Callable[..., Any], history: np.ndarray, tensors: dict[str, Any], device: ChainerDevice
) -> Callable[[], np.ndarray]:
    def run() -> np.ndarray:
        for tensor in tensors.values():
            tensor.cleargrad()
        state = reader(history, tensors, device.xp)
        import_chainer().functions.sum(state).backward()
        return np.append(device.to_host(state.array), device.to_host(tensors["history/R"].grad))

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--gpu", type=int, default=-1)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each side and workload")
    arguments = parser.parse_args()
    device, rows = ChainerDevice.open(arguments.gpu), arguments.batch_size
    samples, rng = random_samples(), np.random.default_rng(0)
    features = filled_window(samples, samples.rows).draw(rows, rng, mirror=False).features
    in_games = features[:, HISTORY_OFFSET:].view(np.uint16)
    cut = in_games * (np.arange(HISTORY_PLIES) < rng.integers(HISTORY_PLIES + 1, size=(rows, 1)))
    weights = random_weights(NetworkSettings(history_units=arguments.units), 0)
    print(f"{arguments.units} units, batch {rows}, {device.description}")
    with device.active(), threadpool_limits(1):
        tensors = ResNet(weights, device).parameters()
        for name, history in (("whole games", in_games), ("uniform lengths", cut)):
            passes = [one_pass(r, history, tensors, device) for r in (read_history, read_padded)]
            np.testing.assert_allclose(passes[0](), passes[1](), rtol=1e-2, atol=1e-3)
            packed, padded = interleaved_rates(passes, arguments.seconds, rounds=15)
            print(
                f"{name} ({np.count_nonzero(history) / rows:.1f} moves on average): "
                f"packed {rows * statistics.median(packed):,.0f} samples/s, "
                f"padded {rows * statistics.median(padded):,.0f}, "
                f"ratio {median_ratio(packed, padded):.2f}"
            )


if __name__ == "__main__":
    main()
