"""Which parts of the input are examined, when it is too large to examine all.

Readers cut the input into *stretches* of some hundreds or thousands of positions. Of every `stride`
stretches in a row, one is taken, at a random place so that no rhythm of the file is followed. So
each record has the same chance, and the sample reaches from the first file's start to the last
one's end. Its seed is fixed: the same input gives the same report.
"""

import random

BUDGET = 2_000_000
"""What a sample may cost. Examining one binary position costs 1."""
TEXT_COST = 0.25
"""Of one character of a text. It takes longer than that, but less text would be too few games."""
_LEAST_STRETCHES = 64


def stride_for(cost: float, budget: int) -> int:
    """For an input of this cost. Up to twice the budget it is 1, and everything is examined."""
    return max(1, int(cost // budget))


class Sampler:
    """Readers ask `gap` what to do with the next stretch, and then `count` it."""

    def __init__(self, stride: int = 1) -> None:
        self.stride = stride
        self._random = random.Random(0)
        self._place = self._random.randrange(stride)  # of the next to take, among its `stride`
        self.gap = self._place
        """How many stretches are to be passed over before the next is taken."""
        self.passed_records: int | None = 0
        """How many records those passed over have held. None once that is not known."""
        self._stretches = 0
        self._cost = self._taken_cost = 0.0

    def count(self, cost: float, records: int | None, stretches: int = 1) -> None:
        """One stretch that is taken, or together up to `gap` that are passed over."""
        self._stretches += stretches
        self._cost += cost
        if self.gap:
            self.gap -= stretches
            known = self.passed_records
            self.passed_records = None if known is None or records is None else known + records
        else:
            self._taken_cost += cost
            left, self._place = self.stride - 1 - self._place, self._random.randrange(self.stride)
            self.gap = left + self._place

    @property
    def share(self) -> float:
        """How much of the input so far was taken, from 0 to 1."""
        return self._taken_cost / self._cost if self._cost else 1.0

    def better_stride(self, budget: int) -> int | None:
        """A shorter stride if the sample came out too small, as in an archive of other things."""
        stride = min(stride_for(self._cost, budget), max(1, self._stretches // _LEAST_STRETCHES))
        too_few = self._stretches < _LEAST_STRETCHES * self.stride or 4 * stride <= self.stride
        return stride if too_few and stride < self.stride else None
