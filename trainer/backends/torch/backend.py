"""The learner's back end in PyTorch. It takes the same steps as Chainer's, but for rounding."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.description import HEADS, network_of
from kifumill_core.network.encoded import Choices, Encoded
from kifumill_core.network.layers import Head, SoftmaxLoss
from kifumill_core.network.torch.foreign import ForeignPass
from kifumill_core.network.torch.resnet import run_network
from kifumill_core.network.weights import STATISTICS, VECTORS, Weights
from trainer.backends.protocol import ILLEGAL_LOGIT, Answers, LossSums, State, no_losses
from trainer.backends.schedule import average_share
from trainer.backends.torch.device import TorchDevice, to_host

Pass = Callable[[Mapping[str, Tensor], Tensor, bool], dict[str, Tensor]]
"""From weights, packed features and whether it is for training, to each head's logits."""

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # another program's network may have no batch norm
        torch._foreach_copy_(targets, sources)


class _Module(nn.Module):
    """A pass with its weights."""

    def __init__(self, run: Pass, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._run = run
        self.learned = {
            name: nn.Parameter(tensor)
            for name, tensor in tensors.items()
            if not name.endswith(STATISTICS)
        }
        self.tensors = tensors | self.learned

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return self._run(self.tensors, features, self.training)


class TorchFramework:
    """A `Framework` for one of so many `ranks`, which have joined a team if they are several."""

    def __init__(self, settings: LearnerSettings, device: TorchDevice, ranks: int) -> None:
        self._settings, self._device, self._ranks = settings, device, ranks
        self.description, self.on_gpu = device.description, device.on_gpu

    def start(self, state: State) -> "TorchTraining":
        return TorchTraining(self._settings, self._device, self._ranks, state)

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
        self, settings: LearnerSettings, device: TorchDevice, ranks: int, state: State
    ) -> None:
        self._settings, self._device, self._ranks = settings, device, ranks
        self._graph = state.graph
        self._pass: Pass = (
            ForeignPass(state.graph, state.weights, self._device.place)
            if state.graph
            else functools.partial(run_network, network_of(state.weights))
        )
        self._steps, self._module = state.step, _Module(self._pass, self._place(state.weights))
        self._averages = self._place({name: state.averages[name] for name in self._module.tensors})
        self._optimizer = self._new_optimizer(state)
        tensors = self._module.tensors
        self._statistics = [tensors[name] for name in tensors if name.endswith(STATISTICS)]
        self._earlier_statistics = [tensor.clone() for tensor in self._statistics]
        self._shared_gradient = self._new_shared_gradient() if ranks > 1 else None

    def find_gradient(self, pieces: Sequence[Encoded]) -> Tensor:
        rows = self._ranks * sum(piece.rows for piece in pieces)
        statistics, before = self._statistics, self._earlier_statistics
        self._clear_gradient()
        _copy(before, statistics)
        try:
            sums = self._add_gradient(pieces[0], rows)
            if len(pieces) > 1:
                moved = [tensor.clone() for tensor in statistics]
                for count, piece in enumerate(pieces[1:], 2):
                    _copy(statistics, before)
                    sums += self._add_gradient(piece, rows)
                    if moved:
                        torch._foreach_lerp_(moved, statistics, 1 / count)
                _copy(statistics, moved)
        except Exception:
            _copy(statistics, before)
            self._clear_gradient()
            raise
        return sums

    def update(self, rate: float) -> None:
        settings = self._settings
        if self._shared_gradient is not None:
            distributed.all_reduce(self._shared_gradient)
        nn.utils.clip_grad_norm_(self._module.learned.values(), settings.clip_norm)
        self._steps += 1
        for group in self._optimizer.param_groups:
            # Chainer adds epsilon before it corrects the second moment's bias, and PyTorch after.
            group.update(lr=rate, eps=_EPSILON / math.sqrt(1 - _BETAS[1] ** self._steps))
        self._optimizer.step()
        with torch.no_grad():
            averages, weights = list(self._averages.values()), list(self._module.tensors.values())
            torch._foreach_lerp_(averages, weights, average_share(settings, self._steps))

    def read_losses(self, steps: Sequence[Tensor]) -> list[LossSums]:
        return list(to_host(torch.stack(list(steps))).astype(np.float64))

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        module = _Module(self._pass, self._place(weights)).eval()
        with torch.no_grad():
            sums = [self._sums(*self._losses(module, minibatch)) for minibatch in minibatches]
        return sum(self.read_losses(sums) if sums else [], no_losses())

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        tensors, upload = self._place(weights), self._device.upload
        for minibatch in minibatches:
            with self._device.mixed_precision():
                heads = self._pass(tensors, upload(minibatch.features), False)
            logits = heads["policy"].flatten().gather(0, upload(minibatch.legal_indices))
            yield to_host(logits.float()), to_host(heads["value"].float().sigmoid().flatten())

    def state(self) -> State:
        adam = self._optimizer.state
        moments = {
            f"{name}/{ours}": adam[parameter][theirs]
            for name, parameter in self._module.learned.items()
            for ours, theirs in (_MOMENTS.items() if self._steps else ())
        }
        weights, moments, averages = (
            {name: to_host(tensor) for name, tensor in tensors.items()}
            for tensors in (self._module.tensors, moments, self._averages)
        )
        return State(self._steps, weights, moments, averages, self._graph)

    def _add_gradient(self, piece: Encoded, minibatch_rows: int) -> Tensor:
        """Gives its losses."""
        losses, counts = self._losses(self._module, piece)
        weighted = [head.weight(self._settings) * loss for head, loss in losses.items()]
        (torch.stack(weighted).sum() / minibatch_rows).backward()
        with torch.no_grad():
            return self._sums(losses, counts)

    def _clear_gradient(self) -> None:
        if self._shared_gradient is None:
            self._optimizer.zero_grad()
        else:
            self._shared_gradient.zero_()

    def _new_shared_gradient(self) -> Tensor:
        """One flat tensor, of which each weight's gradient is a view."""
        learned, start = self._module.learned.values(), 0
        flat = torch.zeros(sum(each.numel() for each in learned), device=self._device.place)
        for parameter in learned:
            parameter.grad = flat.as_strided(parameter.shape, parameter.stride(), start)
            start += parameter.numel()
        distributed.all_reduce(flat)  # NCCL takes its buffers now, before a step fills the GPU
        return flat

    def _place(self, weights: Weights) -> dict[str, Tensor]:
        return {name: self._device.weight(weights[name]) for name in sorted(weights)}

    def _new_optimizer(self, state: State) -> torch.optim.AdamW:
        learned, decay = self._module.learned, self._settings.weight_decay
        vectors = [each for name, each in learned.items() if name.endswith(VECTORS)]
        matrices = [each for name, each in learned.items() if not name.endswith(VECTORS)]
        groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors}]
        optimizer = torch.optim.AdamW(groups, betas=_BETAS, weight_decay=0, fused=True)
        for name, parameter in learned.items():  # zeros too: the first step must find them there
            optimizer.state[parameter] = {
                "step": torch.tensor(float(state.step), device=self._device.place),
                **{
                    theirs: self._device.weight(state.moments[f"{name}/{ours}"])
                    if state.moments
                    else torch.zeros_like(parameter)
                    for ours, theirs in _MOMENTS.items()
                },
            }
        return optimizer

    def _losses(self, module: nn.Module, minibatch: Encoded) -> tuple[dict[Head, Tensor], LossSums]:
        """Each head's summed loss on the device, and on the host the counts of their targets."""
        with self._device.mixed_precision():
            logits = module(self._device.upload(minibatch.features))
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
