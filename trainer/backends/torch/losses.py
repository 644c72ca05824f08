"""The heads' losses in PyTorch, from tensors whose shapes depend only on the number of samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.description import HEADS
from kifumill_core.network.encoded import Choices, Encoded
from kifumill_core.network.layers import Head, SoftmaxLoss
from trainer.backends.protocol import ILLEGAL_LOGIT, no_losses
from trainer.backends.torch.device import TorchDevice

Inputs = dict[str, Tensor]
"""`features`, the targets' `counts` as `LossSums`, and each head's `NAME/chances` and `NAME/mask`.

A softmax's mask is added to its logits. A sigmoid's is 1 where there is a target, and otherwise 0.
"""


def inputs_of(
    minibatch: Encoded, heads: Sequence[Head], settings: LearnerSettings, device: TorchDevice
) -> Inputs:
    """Sparse targets are spread out on the device, so only their indices travel."""
    inputs, counts = {"features": device.upload(minibatch.features)}, no_losses()
    for head in heads:
        target = head.loss.target(minibatch, settings)
        if isinstance(target, Choices):
            (chances, mask), count = _spread(target, device), target.target_count
        else:
            known = ~np.isnan(target)
            chances, mask = map(device.upload, (np.nan_to_num(target), known.astype(np.float32)))
            count = int(known.sum())
        inputs |= {f"{head.name}/chances": chances, f"{head.name}/mask": mask}
        counts[HEADS.index(head), 1] = count
    return inputs | {"counts": device.upload(counts.astype(np.float32))}


def losses_of(
    heads: Sequence[Head], logits: Mapping[str, Tensor], inputs: Inputs
) -> dict[Head, Tensor]:
    """Each head's loss, summed over the samples."""
    losses = {}
    for head in heads:
        own = logits[head.name].float()
        chances, mask = (
            inputs[f"{head.name}/{part}"].view(own.shape) for part in ("chances", "mask")
        )
        if isinstance(head.loss, SoftmaxLoss):
            losses[head] = -((own + mask).log_softmax(1) * chances).sum()
        else:
            losses[head] = ((functional.softplus(own) - own * chances) * mask).sum()
    return losses


def loss_sums(losses: Mapping[Head, Tensor], inputs: Inputs) -> Tensor:
    """`LossSums` on the device."""
    sums = inputs["counts"].clone()
    for head, loss in losses.items():
        sums[HEADS.index(head), 0] = loss.detach()
    return sums


def _spread(choices: Choices, device: TorchDevice) -> tuple[Tensor, Tensor]:
    size, upload = choices.shape[0] * choices.shape[1], device.upload
    weights = upload(choices.weights)
    chances = weights.new_zeros(size).scatter_add_(0, upload(choices.indices), weights)
    mask = torch.full_like(chances, ILLEGAL_LOGIT).scatter_(0, upload(choices.allowed_indices), 0.0)
    return chances, mask
