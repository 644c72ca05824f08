"""The learner's back end in PyTorch. It takes the same steps as Chainer's, but for rounding."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.description import HEADS, network_of
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.torch.foreign import ForeignPass
from kifumill_core.network.torch.resnet import RunLayer, run_network
from kifumill_core.network.weights import STATISTICS, VECTORS, Weights
from trainer.backends.protocol import Answers, LossSums, State, no_losses
from trainer.backends.schedule import average_share
from trainer.backends.torch.device import TorchDevice, to_host
from trainer.backends.torch.losses import Inputs, inputs_of, loss_sums, losses_of
from trainer.backends.torch.recording import Recorder

Pass = Callable[[Mapping[str, Tensor], Tensor, bool], dict[str, Tensor]]
"""From weights, packed features and whether it is for training, to each head's logits."""

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # another program's network may have no batch norm
        torch._foreach_copy_(targets, sources)


class _Recording(NamedTuple):
    """The work of finding a gradient, which reads and writes the same tensors every time."""

    replay: Callable[[], None]
    inputs: Inputs
    sums: Tensor


class TorchFramework:
    """A `Framework` for one of so many `ranks`, which have joined a team if they are several."""

    def __init__(
        self, settings: LearnerSettings, device: TorchDevice, ranks: int, recorder: Recorder | None
    ) -> None:
        self._settings, self._device, self._ranks = settings, device, ranks
        self._recorder = recorder
        self._trainings: weakref.WeakSet[TorchTraining] = weakref.WeakSet()
        self.description, self.on_gpu = device.description, device.on_gpu

    def start(self, state: State) -> "TorchTraining":
        # Another program's graph may compute on the host, which a replay would leave out.
        recorder = None if state.graph else self._recorder
        training = TorchTraining(self._settings, self._device, self._ranks, state, recorder)
        self._trainings.add(training)
        return training

    def within_own_share(self) -> AbstractContextManager[None]:
        return self._device.within_own_share()

    def release_memory(self) -> None:
        for training in self._trainings:
            training.forget_recording()
        if self.on_gpu:
            torch.cuda.empty_cache()


class TorchTraining:
    """A `Training` whose step only queues work: it reads nothing back from a GPU.

    Ranks add up their gradients once these are whole. DistributedDataParallel would send parts
    during the backward pass, and a rank that then ran out of memory could not try again.

    With a `recorder`, the gradient of a whole minibatch is recorded once and then replayed.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        device: TorchDevice,
        ranks: int,
        state: State,
        recorder: Recorder | None,
    ) -> None:
        self._settings, self._device, self._ranks = settings, device, ranks
        self._graph, self._steps = state.graph, state.step
        self._recorder = recorder
        self._recording: _Recording | None = None
        self._pass: Pass
        if state.graph:
            self._pass = ForeignPass(state.graph, state.weights, self._device.place)
            self._heads = [head for head in HEADS if head.exported]
        else:
            network = network_of(state.weights)
            self._pass = functools.partial(run_network, network)
            self._heads = [head for head, _ in network.outputs]
        tensors = self._place(state.weights)
        self._learned = {
            name: nn.Parameter(tensor)
            for name, tensor in tensors.items()
            if not name.endswith(STATISTICS)
        }
        self._weights = tensors | self._learned
        self._averages = self._place({name: state.averages[name] for name in tensors})
        self._optimizer = self._new_optimizer(state)
        self._statistics = [tensors[name] for name in tensors if name.endswith(STATISTICS)]
        self._earlier_statistics = [tensor.clone() for tensor in self._statistics]
        self._shared_gradient = self._new_shared_gradient() if ranks > 1 else None

    def find_gradient(self, pieces: Sequence[Encoded]) -> Tensor:
        _copy(self._earlier_statistics, self._statistics)
        try:
            if self._recorder and pieces[0].rows == self._settings.batch_size // self._ranks:
                inputs = self._inputs(pieces[0])
                self._recording = self._recording or self._record(self._recorder, inputs)
                if self._recording:
                    _copy(list(self._recording.inputs.values()), list(inputs.values()))
                    self._recording.replay()
                    return self._recording.sums.clone()
            self.forget_recording()
            return self._gradient_of_pieces(pieces)
        except Exception:
            _copy(self._statistics, self._earlier_statistics)
            self.forget_recording()
            raise

    def forget_recording(self) -> None:
        """Let go of its memory, in which the gradient lies too."""
        self._recording = None
        self._clear_gradient()

    def update(self, rate: float) -> None:
        settings = self._settings
        if self._shared_gradient is not None:
            distributed.all_reduce(self._shared_gradient)
        nn.utils.clip_grad_norm_(self._learned.values(), settings.clip_norm)
        self._steps += 1
        for group in self._optimizer.param_groups:
            # Chainer adds epsilon before it corrects the second moment's bias, and PyTorch after.
            group.update(lr=rate, eps=_EPSILON / math.sqrt(1 - _BETAS[1] ** self._steps))
        self._optimizer.step()
        with torch.no_grad():
            averages, weights = list(self._averages.values()), list(self._weights.values())
            torch._foreach_lerp_(averages, weights, average_share(settings, self._steps))

    def read_losses(self, steps: Sequence[Tensor]) -> list[LossSums]:
        return list(to_host(torch.stack(list(steps))).astype(np.float64))

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        tensors, sums = self._place(weights), []
        for inputs in map(self._inputs, minibatches):
            with self._device.mixed_precision():
                logits = self._pass(tensors, inputs["features"], False)
            sums.append(loss_sums(losses_of(self._heads, logits, inputs), inputs))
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
            for name, parameter in self._learned.items()
            for ours, theirs in (_MOMENTS.items() if self._steps else ())
        }
        weights, moments, averages = (
            {name: to_host(tensor) for name, tensor in tensors.items()}
            for tensors in (self._weights, moments, self._averages)
        )
        return State(self._steps, weights, moments, averages, self._graph)

    def _record(self, recorder: Recorder, example: Inputs) -> _Recording | None:
        """Leaves the weights and their statistics as they were."""
        inputs = {name: tensor.clone() for name, tensor in example.items()}
        sums, rows = torch.zeros_like(inputs["counts"]), self._ranks * len(inputs["features"])

        def work(run_layer: RunLayer) -> None:
            self._clear_gradient()
            run = functools.partial(self._pass, run_layer=run_layer)  # type: ignore[call-arg]
            sums.copy_(self._add_gradient(run, inputs, rows))

        replay = recorder.record(work, self._clear_gradient)
        _copy(self._statistics, self._earlier_statistics)
        if replay is None:
            self._recorder = None
            return None
        return _Recording(replay, inputs, sums)

    def _gradient_of_pieces(self, pieces: Sequence[Encoded]) -> Tensor:
        rows, statistics = self._ranks * sum(piece.rows for piece in pieces), self._statistics
        sums = self._add_gradient(self._pass, self._inputs(pieces[0]), rows)
        if len(pieces) > 1:
            moved = [tensor.clone() for tensor in statistics]
            for count, piece in enumerate(pieces[1:], 2):
                _copy(statistics, self._earlier_statistics)
                sums += self._add_gradient(self._pass, self._inputs(piece), rows)
                if moved:
                    torch._foreach_lerp_(moved, statistics, 1 / count)
            _copy(statistics, moved)
        return sums

    def _add_gradient(self, run: Pass, inputs: Inputs, minibatch_rows: int) -> Tensor:
        """Gives the losses."""
        with self._device.mixed_precision():
            logits = run(self._weights, inputs["features"], True)
        losses = losses_of(self._heads, logits, inputs)
        weighted = [head.weight(self._settings) * loss for head, loss in losses.items()]
        (torch.stack(weighted).sum() / minibatch_rows).backward()
        return loss_sums(losses, inputs)

    def _inputs(self, minibatch: Encoded) -> Inputs:
        return inputs_of(minibatch, self._heads, self._settings, self._device)

    def _clear_gradient(self) -> None:
        if self._shared_gradient is None:
            self._optimizer.zero_grad()
        else:
            self._shared_gradient.zero_()

    def _new_shared_gradient(self) -> Tensor:
        """One flat tensor, of which each weight's gradient is a view."""
        learned, start = self._learned.values(), 0
        flat = torch.zeros(sum(each.numel() for each in learned), device=self._device.place)
        for parameter in learned:
            parameter.grad = flat.as_strided(parameter.shape, parameter.stride(), start)
            start += parameter.numel()
        distributed.all_reduce(flat)  # NCCL takes its buffers now, before a step fills the GPU
        return flat

    def _place(self, weights: Weights) -> dict[str, Tensor]:
        return {name: self._device.weight(weights[name]) for name in sorted(weights)}

    def _new_optimizer(self, state: State) -> torch.optim.AdamW:
        learned, decay = self._learned, self._settings.weight_decay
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
