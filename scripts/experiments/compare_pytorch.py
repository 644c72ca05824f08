#!/usr/bin/env python3
"""The learner against PyTorch on one CPU core: the same network, weights, batch size and step.

Both run forward, loss, backward, clipping and AdamW. Only ours also draws and encodes its minibatch
and averages its weights. PyTorch runs in the faster of its two memory formats. The first losses
must agree, which shows that the networks are the same. Needs `pip install torch`.
"""

import argparse
import statistics
from collections.abc import Callable

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

from kifumill.bench.learner import filled_window, fresh_backend, random_samples, training_step
from kifumill.bench.timing import interleaved_rates, median_ratio
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.description import HEADS, settings_of
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.initial import random_weights
from kifumill_core.network.layers import MEAN_CENTRE, MEAN_SCALE, Head, SoftmaxLoss
from kifumill_core.network.weights import NORM_DECAY, STATISTICS, Weights
from kifumill_core.shogi.encoding import unpack_planes
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_PLANES

TARGETS = {"4x64": 1.0, "10x192": 1.5}


class TorchNetwork:
    def __init__(self, weights: Weights, memory_format: torch.memory_format) -> None:
        self.blocks = settings_of(weights).blocks
        self.tensors = {}
        for name, array in weights.items():
            is_pointwise = name in ("policy/W", "value/W", "soft/W")
            tensor = torch.tensor(array[None, None] if is_pointwise else array)
            if tensor.ndim == 4:
                tensor = tensor.permute(3, 2, 0, 1).clone(memory_format=memory_format)
            self.tensors[name] = tensor.requires_grad_(not name.endswith(STATISTICS))

    def __call__(self, board: torch.Tensor, hands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = self.tensors
        stem = self.convolve("stem", board) + (hands @ tensors["hand/W"])[:, :, None, None]
        trunk = self.norm("stem", stem).relu_()
        for block in range(self.blocks):
            first, second = f"block{block}a", f"block{block}b"
            branch = self.convolve(first, trunk)
            if f"{first}/pool" in tensors:
                branch = branch + (trunk.mean((2, 3)) @ tensors[f"{first}/pool"])[:, :, None, None]
            branch = self.norm(first, branch).relu_()
            trunk = self.norm(second, self.convolve(second, branch)).add_(trunk).relu_()
        policy = self.convolve("policy", trunk).flatten(1) + tensors["policy/b"]
        means = self.norm("pooled", self.convolve("pooled", trunk)).relu_().mean((2, 3))
        value = (means - MEAN_CENTRE) * MEAN_SCALE
        hidden = torch.addmm(tensors["hidden/b"], value, tensors["hidden/W"]).relu_()
        outcome, material = (
            torch.addmm(tensors[f"{layer}/b"], hidden, tensors[f"{layer}/W"])
            for layer in ("outcome", "material")
        )
        soft = self.convolve("soft", trunk).flatten(1) + tensors["soft/b"]
        return policy, outcome, soft, material

    def convolve(self, layer: str, board: torch.Tensor) -> torch.Tensor:
        kernel = self.tensors[f"{layer}/W"]
        return functional.conv2d(board, kernel, padding=kernel.shape[-1] // 2)

    def norm(self, layer: str, board: torch.Tensor) -> torch.Tensor:
        parts = (self.tensors[f"{layer}/{part}"] for part in (*STATISTICS, "gamma", "beta"))
        return functional.batch_norm(board, *parts, training=True, momentum=1 - NORM_DECAY)


def head_loss(
    head: Head, batch: Encoded, settings: LearnerSettings, illegal: torch.Tensor
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function from the head's logits to its summed loss."""
    if isinstance(head.loss, SoftmaxLoss):
        wanted = torch.tensor(head.loss.target(batch, settings).probabilities())
        return lambda logits: functional.cross_entropy(
            logits.masked_fill(illegal, -1e9), wanted, reduction="sum"
        )
    targets = torch.tensor(head.loss.target(batch, settings)).reshape(batch.rows, -1)
    chances, known = targets.nan_to_num(), (~targets.isnan()).float()
    return lambda logits: functional.binary_cross_entropy_with_logits(
        logits, chances, known, reduction="sum"
    )


def torch_step(
    weights: Weights, batch: Encoded, settings: LearnerSettings, memory_format: torch.memory_format
) -> Callable[[], float]:
    """A function that takes one step on `batch`, and returns the loss before it."""
    rows = len(batch.features)
    input1 = np.empty((rows, BOARD_PLANES, 9, 9), np.float32)
    input2 = np.empty((rows, HAND_PLANES, 9, 9), np.float32)
    unpack_planes(batch.features, input1, input2)
    board = torch.tensor(input1).contiguous(memory_format=memory_format)
    hands, illegal = torch.tensor(input2[:, :, 0, 0]), torch.tensor(~batch.legal())
    losses = [head_loss(head, batch, settings, illegal) for head in HEADS]
    network = TorchNetwork(weights, memory_format)
    parameters = [tensor for tensor in network.tensors.values() if tensor.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate / 10, fused=True)

    def step() -> float:
        outputs = zip(HEADS, losses, network(board, hands), strict=True)
        loss = sum(head.weight(settings) * of(logits) for head, of, logits in outputs) / rows
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
        optimizer.step()
        return loss.item()

    return step


def compare(network: NetworkSettings, settings: LearnerSettings, seconds: float) -> float:
    weights, samples = random_weights(network, 0), random_samples()
    rows = settings.batch_size
    batch = filled_window(samples, samples.rows).draw(rows, np.random.default_rng(0), mirror=True)
    our_losses = fresh_backend(network, settings, -1).step(batch, 0.0)[:, 0] / rows
    our_loss = our_losses @ [head.weight(settings) for head in HEADS]
    formats = (torch.channels_last, torch.contiguous_format)
    steps = [torch_step(weights, batch, settings, memory_format) for memory_format in formats]
    for step in steps:
        np.testing.assert_allclose(step(), our_loss, rtol=1e-4)
    ours, *peers = interleaved_rates([training_step(network, settings, -1), *steps], seconds)
    theirs = max(peers, key=statistics.median)
    print(
        f"{network.blocks}x{network.channels}, batch {rows}: "
        f"kifumill {rows * statistics.median(ours):.1f} samples/s, "
        f"PyTorch {torch.__version__} {rows * statistics.median(theirs):.1f} "
        f"({formats[peers.index(theirs)]})"
    )
    return median_ratio(ours, theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(TARGETS), metavar="BLOCKSxCHANNELS")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each side and network")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    missed = False
    for name in arguments.networks:
        blocks, channels = map(int, name.split("x"))
        network = NetworkSettings(blocks=blocks, channels=channels)
        settings = LearnerSettings(batch_size=arguments.batch_size)
        with threadpool_limits(1):
            ratio = compare(network, settings, arguments.seconds)
        print(f"  ratio {ratio:.2f}" + (f", target {TARGETS[name]}" if name in TARGETS else ""))
        missed |= ratio < TARGETS.get(name, 0)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
