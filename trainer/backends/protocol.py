"""What the learner needs of a framework. Only NumPy arrays cross this seam."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.description import HEADS
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.weights import Weights

LossSums = NDArray[np.float64]
"""(heads, 2): for each of `HEADS`, a sum of losses and the number of targets that it covers."""
Answers = tuple[NDArray[np.float32], NDArray[np.float32]]
"""The legal moves' logits, in step with `legal_indices`, and (rows,) chances to win."""

MOMENTS = ("m", "v")
"""Adam's running means of a gradient and of its square."""
ILLEGAL_LOGIT = -1e9


def no_losses() -> LossSums:
    """Sums to which no minibatch has added yet: (heads, 2)."""
    return np.zeros((len(HEADS), 2))


class State(NamedTuple):
    """All that a back end holds, on the host and in the layout of `model.weights`."""

    step: int
    """Steps taken so far."""
    weights: Weights
    moments: Weights
    """`NAME/m` and `NAME/v` for each learned weight. Empty before the first step."""
    averages: Weights
    """A moving average of the weights, batch norm's statistics too. Models are made of it."""
    graph: bytes = b""
    """Of a network that is not ours: see `onnx.foreign` and `module_models`. It needs PyTorch."""

    @classmethod
    def first(cls, weights: Weights) -> Self:
        return cls(0, weights, {}, weights)


class Backend(Protocol):
    """A network and its optimiser on one device. One thread uses it, and calls `restore` first."""

    description: str
    """The framework, device and precision, for people to read."""
    on_gpu: bool
    """Whether `step` returns before its work is done."""

    def restore(self, state: State) -> None:
        """Go on from a state that any back end gave. Its arrays are left as they are."""

    def step(self, minibatch: Encoded, rate: float) -> Any:
        """Take one step of the optimiser. Gives the losses from before it, for `read_losses`."""

    def read_losses(self, steps: Sequence[Any]) -> list[LossSums]:
        """What some steps gave, in one transfer. It waits for the last of them to end."""

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        """The losses of these weights as they would be published, on running statistics."""

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        """What these weights, as they would be published, say of each minibatch."""

    def state(self) -> State:
        """A copy, which later steps leave alone."""

    def export(self, weights: Weights) -> bytes:
        """These weights as an ONNX model in dlshogi's layout."""
