"""What the search needs of a network."""

from typing import Protocol

from kifumill_core.leaves import Leaves


class Evaluator(Protocol):
    """One model, loaded and warm on one device. One thread at a time uses it."""

    description: str
    """The back end, device and precision in use, for people to read."""

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        """Fill `logits` and `values` for the first `rows` rows, with the GIL released meanwhile.

        A row's answer does not depend on the other rows or on its place in the batch.
        """
