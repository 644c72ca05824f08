"""What the search needs of a network."""

from collections.abc import Callable
from typing import Protocol

from kifumill_core.shogi.leaves import Leaves

READS_HISTORY = 1 << 32
IN_FLIGHT = 2
"""Batches that a GPU is given at once: it copies one while it computes the other."""

Wait = Callable[[], object]
"""Returns once a submitted batch has its answers, or raises what went wrong."""


class Evaluator(Protocol):
    """One model, loaded and warm on one device. One thread at a time uses it.

    It may also have these, which the functions below look for:

    - `submit(leaves, rows) -> Wait` starts `evaluate` and returns at once. Any thread may wait.
    - `reads_history` is true if its model reads the latest moves.
    - `fallback` says why it runs at a higher precision than was asked for.
    - `reopen() -> Evaluator` loads the same model at the next higher precision.
    """

    description: str
    """The back end, device and precision in use, for people to read."""

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        """Fill `logits` and `values` for the first `rows` rows, with the GIL released meanwhile.

        A row's answer does not depend on the other rows or on its place in the batch.
        """


def answers_later(evaluator: Evaluator) -> bool:
    """Whether it has `submit`, so that a second batch can be on its way."""
    return hasattr(evaluator, "submit")


def submit(evaluator: Evaluator, leaves: Leaves, rows: int) -> Wait:
    """Start a batch, which must stay untouched until it has been waited for.

    An evaluator that cannot answer later does all its work here.
    """
    if start := getattr(evaluator, "submit", None):
        return start(leaves, rows)
    evaluator.evaluate(leaves, rows)
    return lambda: None


def fallback_of(evaluator: Evaluator) -> str:
    """Why it runs at a higher precision than was asked for. Empty if it does not."""
    return getattr(evaluator, "fallback", "")


def reopener_of(evaluator: Evaluator) -> Callable[[], Evaluator] | None:
    """What loads its model at the next higher precision, if there is one."""
    return getattr(evaluator, "reopen", None)


def model_tag(evaluator: Evaluator, generation: int, swaps: int = 0) -> int:
    """What the search knows of a model: its generation, a cache key, and which inputs it reads."""
    reads_history = getattr(evaluator, "reads_history", False)
    return swaps << 33 | (READS_HISTORY if reads_history else 0) | generation
