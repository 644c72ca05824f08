"""The learner's back end in PyTorch. It takes the same steps as Chainer's, but for rounding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.description import HEADS
from kifumill_core.network.encoded import Choices, Encoded
from kifumill_core.network.layers import Head, SoftmaxLoss
from kifumill_core.network.weights import Weights
from trainer.backends.muon import muon_groups, muon_step
from trainer.backends.protocol import ILLEGAL_LOGIT, Answers, LossSums, State, no_losses
from trainer.backends.schedule import average_share
from trainer.backends.torch.device import TorchDevice, to_host
from trainer.backends.torch.module import UserModule
from trainer.backends.torch.trainee import Heads, ModuleTrainee, PassTrainee, Trainee

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # another program's network may have no batch norm
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def _move(means: list[Tensor], tensors: list[Tensor], share: float) -> None:
    """Move each mean by `share` of the way. Integers, such as counters, have none, and follow."""
    for mean, tensor in zip(means, tensors, strict=True):
        if not mean.is_floating_point():
            mean.copy_(tensor)
    if floats := [index for index, mean in enumerate(means) if mean.is_floating_point()]:
        torch._foreach_lerp_([means[i] for i in floats], [tensors[i] for i in floats], share)


@torch.no_grad()
def _stack(tensors: list[Any]) -> Tensor:
    return torch.stack(tensors).flatten(1, -2)


def _placed_like(tensor: Tensor, array: np.ndarray) -> Tensor:
    """A copy of the array on the tensor's device, with its axes in the same order in memory."""
    return torch.empty_like(tensor).copy_(torch.tensor(array))


class TorchFramework:
    """A `Framework` for one of so many `ranks`, which have joined a team if they are several.

    With a `module`, every state that it is given has that module's weights.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        device: TorchDevice,
        ranks: int,
        module: UserModule | None = None,
    ) -> None:
        self._settings, self._device, self._ranks, self._module = settings, device, ranks, module
        self.description, self.on_gpu = device.description, device.on_gpu

    def start(self, state: State) -> "TorchTraining":
        device, module = self._device, self._module
        network = ModuleTrainee(device, state, module) if module else PassTrainee(device, state)
        return TorchTraining(self._settings, device, self._ranks, state, network)

    def within_own_share(self) -> AbstractContextManager[None]:
        return self._device.within_own_share()

    def release_memory(self) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()


class TorchTraining:
    """A `Training` whose step only queues work: it reads nothing back from a GPU.

    Ranks add up their gradients once these are whole. DistributedDataParallel would send parts
    during the backward pass, and a rank that then ran out of memory could not try again.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        device: TorchDevice,
        ranks: int,
        state: State,
        network: Trainee,
    ) -> None:
        self._settings, self._device, self._ranks = settings, device, ranks
        self._graph, self._steps, self._network = state.graph, state.step, network
        tensors = network.tensors().items()
        self._averages = {name: _placed_like(each, state.averages[name]) for name, each in tensors}
        self._optimizer = self._new_optimizer(state)
        self._muon_groups = [
            [network.learned[name] for name in each] for each in muon_groups(state)
        ]
        self._earlier_statistics = [tensor.clone() for tensor in self._statistics()]
        self._shared_gradient = self._new_shared_gradient() if ranks > 1 else None

    def find_gradient(self, pieces: Sequence[Encoded]) -> Tensor:
        rows = self._ranks * sum(piece.rows for piece in pieces)
        before = self._earlier_statistics
        self._clear_gradient()
        _copy(before, self._statistics())
        try:
            sums = self._add_gradient(pieces[0], rows)
            if len(pieces) > 1:
                moved = [tensor.clone() for tensor in self._statistics()]
                for count, piece in enumerate(pieces[1:], 2):
                    _copy(self._statistics(), before)
                    sums += self._add_gradient(piece, rows)
                    _move(moved, self._statistics(), 1 / count)
                _copy(self._statistics(), moved)
        except Exception:
            _copy(self._statistics(), before)
            self._clear_gradient()
            raise
        return sums

    def update(self, rate: float) -> None:
        settings = self._settings
        if self._shared_gradient is not None:
            distributed.all_reduce(self._shared_gradient)
        nn.utils.clip_grad_norm_(self._network.learned.values(), settings.clip_norm)
        self._steps += 1
        for group in self._optimizer.param_groups:
            # Chainer adds epsilon before it corrects the second moment's bias, and PyTorch after.
            group.update(lr=rate, eps=_EPSILON / math.sqrt(1 - _BETAS[1] ** self._steps))
        before = [_stack(group) for group in self._muon_groups]
        self._optimizer.step()
        for group, matrices in zip(self._muon_groups, before, strict=True):
            self._take_muon_step(group, matrices, rate)
        averages, weights = list(self._averages.values()), list(self._network.tensors().values())
        _move(averages, weights, average_share(settings, self._steps))

    def read_losses(self, steps: Sequence[Tensor]) -> list[LossSums]:
        return list(to_host(torch.stack(list(steps))).astype(np.float64))

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        with torch.no_grad(), self._network.playing(weights) as heads:
            sums = [self._sums(*self._losses(heads, minibatch)) for minibatch in minibatches]
        return sum(self.read_losses(sums) if sums else [], no_losses())

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        with torch.no_grad(), self._network.playing(weights) as heads:
            return iter([self._answers(heads, minibatch) for minibatch in minibatches])

    def state(self) -> State:
        adam = self._optimizer.state
        moments = {
            f"{name}/{ours}": adam[parameter][theirs]
            for name, parameter in self._network.learned.items()
            for ours, theirs in (_MOMENTS.items() if self._steps else ())
        }
        weights, moments, averages = (
            {name: to_host(tensor) for name, tensor in tensors.items()}
            for tensors in (self._network.tensors(), moments, self._averages)
        )
        return State(self._steps, weights, moments, averages, self._graph)

    def _add_gradient(self, piece: Encoded, minibatch_rows: int) -> Tensor:
        """Gives its losses."""
        losses, counts = self._losses(self._network.heads, piece)
        weighted = [head.weight(self._settings) * loss for head, loss in losses.items()]
        with self._network.backward_pass():
            (torch.stack(weighted).sum() / minibatch_rows).backward()
        with torch.no_grad():
            return self._sums(losses, counts)

    def _take_muon_step(self, weights: list[Tensor], before: Tensor, rate: float) -> None:
        momentum = _stack([self._optimizer.state[weight][_MOMENTS["m"]] for weight in weights])
        gradient = _stack([weight.grad for weight in weights])
        after = muon_step(before, momentum, gradient, rate, self._settings.weight_decay)
        _copy(weights, list(after.reshape(-1, *weights[0].shape)))

    def _clear_gradient(self) -> None:
        if self._shared_gradient is None:
            self._optimizer.zero_grad()
        else:
            self._shared_gradient.zero_()

    def _new_shared_gradient(self) -> Tensor:
        """One flat tensor, of which each weight's gradient is a view."""
        learned, start = self._network.learned.values(), 0
        flat = torch.zeros(sum(each.numel() for each in learned), device=self._device.place)
        for parameter in learned:
            parameter.grad = flat.as_strided(parameter.shape, parameter.stride(), start)
            start += parameter.numel()
        distributed.all_reduce(flat)  # NCCL takes its buffers now, before a step fills the GPU
        return flat

    def _new_optimizer(self, state: State) -> torch.optim.AdamW:
        learned, undecayed = self._network.learned, self._network.undecayed
        vectors = [each for name, each in learned.items() if name in undecayed]
        matrices = [each for name, each in learned.items() if name not in undecayed]
        decay = self._settings.weight_decay
        groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors}]
        optimizer = torch.optim.AdamW(groups, betas=_BETAS, weight_decay=0, fused=True)
        for name, parameter in learned.items():  # zeros too: the first step must find them there
            has_moments = f"{name}/m" in state.moments  # a module may have had it frozen until now
            optimizer.state[parameter] = {
                "step": torch.tensor(float(state.step * has_moments), device=self._device.place),
                **{
                    theirs: _placed_like(parameter, state.moments[f"{name}/{ours}"])
                    if has_moments
                    else torch.zeros_like(parameter)
                    for ours, theirs in _MOMENTS.items()
                },
            }
        return optimizer

    def _statistics(self) -> list[Tensor]:
        """The weights that a forward pass may move. A module's frozen parameters are not."""
        tensors = self._network.tensors().items()
        return [
            tensor
            for name, tensor in tensors
            if name not in self._network.learned and not isinstance(tensor, nn.Parameter)
        ]

    def _answers(self, heads: Heads, minibatch: Encoded) -> Answers:
        upload = self._device.upload
        with self._device.mixed_precision():
            logits = heads(upload(minibatch.features))
        legal = logits["policy"].flatten().gather(0, upload(minibatch.legal_indices))
        return to_host(legal.float()), to_host(logits["value"].float().sigmoid().flatten())

    def _losses(self, heads: Heads, minibatch: Encoded) -> tuple[dict[Head, Tensor], LossSums]:
        """Each head's summed loss on the device, and on the host the counts of their targets."""
        with self._device.mixed_precision():
            logits = heads(self._device.upload(minibatch.features))
        losses, counts = {}, no_losses()
        for index, head in enumerate(HEADS):
            if head.name in logits:
                losses[head], counts[index, 1] = self._loss(
                    head, logits[head.name].float(), minibatch
                )
        return losses, counts

    def _loss(self, head: Head, logits: Tensor, minibatch: Encoded) -> tuple[Tensor, int]:
        upload = self._device.upload
        if isinstance(head.loss, SoftmaxLoss):
            choices = head.loss.target(minibatch, self._settings)
            log_chances = self._allowed_only(logits, choices).log_softmax(1).flatten()
            wanted = log_chances.gather(0, upload(choices.indices))
            return -(wanted * upload(choices.weights)).sum(), choices.target_count
        targets = head.loss.target(minibatch, self._settings).reshape(logits.shape)
        known = ~np.isnan(targets)
        chances, mask = upload(np.nan_to_num(targets)), upload(known.astype(np.float32))
        return ((functional.softplus(logits) - logits * chances) * mask).sum(), int(known.sum())

    def _allowed_only(self, logits: Tensor, choices: Choices) -> Tensor:
        penalty = logits.new_full([logits.numel()], ILLEGAL_LOGIT)
        penalty.scatter_(0, self._device.upload(choices.allowed_indices), 0.0)
        return logits + penalty.view(logits.shape)

    def _sums(self, losses: dict[Head, Tensor], counts: LossSums) -> Tensor:
        sums = self._device.upload(counts.astype(np.float32))
        for head, loss in losses.items():
            sums[HEADS.index(head), 0] = loss
        return sums
