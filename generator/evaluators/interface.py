"""What the search needs of a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from kifumill_core.shogi.leaves import Leaves

READS_HISTORY = 1 << 32
"""The bit of a model's tag that tells the search to fill in the latest moves."""
IN_FLIGHT = 2
"""Batches that a GPU is given at once: it copies one while it computes the other."""

Wait = Callable[[], object]
"""Returns once a submitted batch has its answers, or raises what went wrong."""


class Evaluator(ABC):
    """One model, loaded and warm on one device. One thread at a time uses it."""

    description: str
    """The back end, device and precision in use, for people to read."""
    precision: str = ""
    """A value of `evaluator.precision`. `open_evaluator` sets it, unless the back end has."""
    reads_history: bool = False
    """Whether the model reads the latest moves as well as the position."""
    answers_later: bool = False
    """Whether `submit` returns before the work is done, so that a second batch can be started."""
    fallback: str = ""
    """Why it runs at a higher precision than was asked for. Empty if it does not."""
    reopen: "Callable[[], Evaluator] | None" = None
    """Loads the same model at the next higher precision. None at the highest."""

    @abstractmethod
    def evaluate(self, leaves: Leaves, rows: int) -> None:
        """Answer the first `rows` positions of `leaves`, with the GIL released meanwhile.

        It fills `leaves.logits` with one logit for each legal move, and `leaves.values` with each
        position's chance to win, from 0 to 1, for the side to move. A row's answer does not depend
        on the other rows or on its place in the batch.
        """

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        """Start `evaluate`. `leaves` must stay untouched until some thread has waited for it."""
        self.evaluate(leaves, rows)
        return lambda: None


class DeviceEvaluator(Evaluator):
    """An evaluator whose batches run on a device, while the thread that gave them goes on."""

    answers_later = True

    @abstractmethod
    def submit(self, leaves: Leaves, rows: int) -> Wait: ...

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self.submit(leaves, rows)()


def model_tag(evaluator: Evaluator, generation: int, swaps: int = 0) -> int:
    """What the search knows of a model, as one number that is also the key of its cached answers.

    The low 32 bits are the generation, the next is `READS_HISTORY`, and the rest are `swaps`: how
    many models the search was given before this one.
    """
    return swaps << 33 | (READS_HISTORY if evaluator.reads_history else 0) | generation
