"""What the search needs of a network."""

from typing import Protocol

from kifumill_core.leaves import Leaves

READS_HISTORY = 1 << 32


class Evaluator(Protocol):
    """One model, loaded and warm on one device. One thread at a time uses it."""

    description: str
    """The back end, device and precision in use, for people to read."""

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        """Fill `logits` and `values` for the first `rows` rows, with the GIL released meanwhile.

        A row's answer does not depend on the other rows or on its place in the batch.
        """


def model_tag(evaluator: Evaluator, generation: int, swaps: int = 0) -> int:
    """What the search knows of a model: its generation, a cache key, and which inputs it reads.

    An evaluator whose model reads the latest moves must say so, with a true `reads_history`.
    """
    reads_history = getattr(evaluator, "reads_history", False)
    return swaps << 33 | (READS_HISTORY if reads_history else 0) | generation
