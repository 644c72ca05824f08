"""The `Backend` of every framework: it fits a framework's work into the memory that there is.

A minibatch that does not fit is cut into pieces, and their gradients are summed. Each rank does so
by itself, because ranks exchange nothing until a gradient is whole.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from kifumill_core.network.description import settings_of
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.onnx.foreign import foreign_model
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import Weights, fold_norms
from kifumill_core.system.errors import KifumillError, is_out_of_memory
from trainer.backends.module_models import module_model
from trainer.backends.protocol import Answers, LossSums, State

Result = TypeVar("Result")

SMALLEST_PIECE = 16
"""In samples. Batch norm sees one piece at a time, and fewer would make its statistics noise."""
_SPARED_BYTES = 2 << 30
"""Of a GPU, for those that come later: a rater, a match, and a worker's next model."""

log = logging.getLogger(__name__)


def own_share(available: int) -> int:
    """The bytes that a learner may take of a GPU, out of those that it holds or that are free."""
    return max(available - _SPARED_BYTES, available // 2)


class Training(Protocol):
    """One network and its optimiser, on a device. It takes their memory when it is made."""

    def find_gradient(self, pieces: Sequence[Encoded]) -> Any:
        """Of the mean loss over all the pieces. Gives their losses, for `read_losses`.

        The running statistics move once, by the pieces' mean. If it raises, they have not moved.
        """

    def update(self, rate: float) -> None:
        """Take one step of AdamW along that gradient. All ranks call it together."""

    def read_losses(self, steps: Sequence[Any]) -> list[LossSums]: ...

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums: ...

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]: ...

    def state(self) -> State: ...


class Framework(Protocol):
    """Chainer or PyTorch, on one device."""

    description: str
    on_gpu: bool

    def start(self, state: State) -> Training:
        """Put a state on the device. All ranks call it together."""

    def within_own_share(self) -> AbstractContextManager[None]:
        """Within it, to take more of a GPU than `own_share` is to run out of memory."""

    def release_memory(self) -> None:
        """Give back to the device what the framework keeps for reuse."""


class SplittingBackend:
    """A `Backend` for minibatches of `rows` samples. `module` is `network.module`, if any."""

    def __init__(self, framework: Framework, rows: int, module: str = "") -> None:
        self._framework, self._rows, self._module = framework, rows, module
        self.description, self.on_gpu = framework.description, framework.on_gpu
        self._held: Training | None = None
        self._graph, self._network_name = b"", "the network"
        self._pieces = 1
        self._is_settled = False
        """Whether a step has taken its memory since the number of pieces was last chosen."""
        self._last_notice = ""

    def try_out(self, state: State, minibatch: Encoded) -> None:
        """Take a step and validate it, then forget all that. Raises if they cannot be made to fit.

        The memory goes back too, so that workers which are still starting get theirs first.
        """
        self.restore(state)
        self.read_losses([self.step(minibatch, 0.0)])
        self.measure(state.averages, [minibatch])
        with self._explaining_memory():
            self._forget()

    def restore(self, state: State) -> None:
        self._graph, self._network_name = state.graph, self._module or _network_name(state)
        with self._explaining_memory():
            self._forget()
            self._held = self._framework.start(state)

    def step(self, minibatch: Encoded, rate: float) -> Any:
        with self._explaining_memory():
            losses = self._fitted(lambda: self._training.find_gradient(self._cut(minibatch)))
            self._is_settled = True
            self._training.update(rate)
            return losses

    def read_losses(self, steps: Sequence[Any]) -> list[LossSums]:
        with self._explaining_memory():
            return self._fitted(lambda: self._training.read_losses(steps))

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        def measure_pieces() -> LossSums:
            pieces = [piece for minibatch in minibatches for piece in self._cut(minibatch)]
            return self._training.measure(weights, pieces)

        with self._explaining_memory():
            return self._fitted(measure_pieces)

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        def answer_pieces() -> list[Answers]:
            groups = [self._cut(minibatch) for minibatch in minibatches]
            answers = self._training.answer(weights, [piece for each in groups for piece in each])
            return [_joined([next(answers) for _ in group]) for group in groups]

        with self._explaining_memory():
            return iter(self._fitted(answer_pieces))

    def state(self) -> State:
        with self._explaining_memory():
            return self._fitted(self._training.state)

    def export(self, weights: Weights) -> bytes:
        if self._module:
            return module_model(self._graph, weights)
        return foreign_model(self._graph, weights) if self._graph else to_onnx(fold_norms(weights))

    @property
    def _training(self) -> Training:
        assert self._held, "restore comes first"
        return self._held

    def _cut(self, minibatch: Encoded) -> list[Encoded]:
        return minibatch.split(min(self._pieces, max(1, minibatch.rows // SMALLEST_PIECE)))

    def _fitted(self, work: Callable[[], Result]) -> Result:
        """Do `work`, with twice as many pieces each time that memory runs out."""
        pieces_before = self._pieces
        while True:
            try:
                # The limit is lifted once a step has its memory, since a match uses the same pool.
                with nullcontext() if self._is_settled else self._framework.within_own_share():
                    result = work()
                break
            except Exception as error:
                if not is_out_of_memory(error) or self._rows < 2 * self._pieces * SMALLEST_PIECE:
                    raise
            # Only here, past the handler, has the traceback let go of the attempt's arrays.
            self._pieces, self._is_settled = 2 * self._pieces, False
            self._release()
        if self._pieces != pieces_before:
            self._tell_of_pieces()
        return result

    def _tell_of_pieces(self) -> None:
        notice = (
            f"{self._rows:,} samples at once do not fit in memory with {self._network_name}: "
            f"each minibatch is split into {self._pieces} pieces, and their gradients are summed"
        )
        if notice != self._last_notice:
            log.warning("%s", notice)
        self._last_notice = notice

    def _forget(self) -> None:
        was_holding, self._held = self._held is not None, None
        self._pieces, self._is_settled = 1, False
        if was_holding:
            self._release()

    def _release(self) -> None:
        gc.collect()
        self._framework.release_memory()

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fix = (
                "train a smaller model"
                if self._graph
                else "lower network.blocks, network.channels, network.growth or steering.sizes"
            )
            rows = math.ceil(self._rows / self._pieces)
            piece = f", even at {rows} samples at once" * (self._pieces > 1)
            other = "give it a GPU of its own with learner.gpu" if self.on_gpu else "free some"
            raise KifumillError(
                f"the learner ({self.description}) is out of memory with {self._network_name}"
                f"{piece}: {fix}, or {other}"
            ) from None


def _network_name(state: State) -> str:
    if state.graph:
        return "the network of learner.start_from"
    network = settings_of(state.weights)
    return f"the {network.blocks}x{network.channels} network"


def _joined(answers: Sequence[Answers]) -> Answers:
    logits, chances = map(np.concatenate, zip(*answers, strict=True))
    return logits, chances
