"""The networks that PyTorch trains: a pass over named weights, or the user's own module."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, distributed, nn

from kifumill_core.network.description import network_of
from kifumill_core.network.torch.foreign import ForeignPass
from kifumill_core.network.torch.resnet import run_network
from kifumill_core.network.weights import STATISTICS, VECTORS, Weights
from trainer.backends.protocol import State
from trainer.backends.torch.device import TorchDevice
from trainer.backends.torch.module import UserModule

Heads = Callable[[Tensor], dict[str, Tensor]]
"""From packed features to each head's logits, of (batch, outputs)."""
Pass = Callable[[Mapping[str, Tensor], Tensor, bool], dict[str, Tensor]]
"""From weights, packed features and whether it is for training, to each head's logits."""


class Trainee(Protocol):
    """A network with its weights, on a device."""

    learned: dict[str, Tensor]
    """The weights that follow a gradient."""
    undecayed: set[str]
    """The names of those that weight decay leaves alone."""

    def tensors(self) -> dict[str, Tensor]:
        """All the weights, always in the same order. Ask again after a forward pass."""

    def heads(self, features: Tensor) -> dict[str, Tensor]:
        """The forward pass of training, which moves the running statistics."""

    def backward_pass(self) -> AbstractContextManager[None]:
        """The context of a backward pass."""

    def playing(self, weights: Weights) -> AbstractContextManager[Heads]:
        """The forward pass of play, with other weights. Training waits until the context ends."""


class PassTrainee:
    """Our own network, or another program's ONNX graph."""

    def __init__(self, device: TorchDevice, state: State) -> None:
        self._device = device
        self._pass: Pass = (
            ForeignPass(state.graph, state.weights, device.place)
            if state.graph
            else functools.partial(run_network, network_of(state.weights))
        )
        self._tensors = self._place(state.weights)
        self.learned = {
            name: tensor.requires_grad_()
            for name, tensor in self._tensors.items()
            if not name.endswith(STATISTICS)
        }
        self.undecayed = {name for name in self.learned if name.endswith(VECTORS)}

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def heads(self, features: Tensor) -> dict[str, Tensor]:
        return self._pass(self._tensors, features, True)

    def backward_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def playing(self, weights: Weights) -> Iterator[Heads]:
        tensors = self._place(weights)
        yield lambda features: self._pass(tensors, features, False)

    def _place(self, weights: Weights) -> dict[str, Tensor]:
        return {name: self._device.weight(weights[name]) for name in sorted(weights)}


class ModuleTrainee:
    """An instance of the user's module. Other weights are copied in and out of it in place."""

    def __init__(self, device: TorchDevice, state: State, source: UserModule) -> None:
        self._source = source
        self._module: nn.Module = source.new_instance().to(device.place)
        source.load(self._module, state.weights)
        self.learned = {name: each for name, each in self.tensors().items() if each.requires_grad}
        self.undecayed = source.undecayed
        # Dropout draws other masks on each rank, and after each restart.
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        torch.manual_seed(np.random.default_rng([source.seed, state.step, rank]).integers(2**63))

    def tensors(self) -> dict[str, Tensor]:
        return self._source.tensors(self._module)

    def heads(self, features: Tensor) -> dict[str, Tensor]:
        return self._source.logits(self._module, features)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._source.backward_pass()

    @contextmanager
    def playing(self, weights: Weights) -> Iterator[Heads]:
        own = {name: tensor.detach().clone() for name, tensor in self.tensors().items()}
        try:
            self._source.load(self._module, weights)
            self._module.eval()
            yield self.heads
        finally:
            self._module.train()
            for name, tensor in self.tensors().items():
                tensor.detach().copy_(own[name])
