"""The processes that train one network together. Each is a rank, and rank 0 leads."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Team(Protocol):
    """Every rank must make the same calls in the same order. Each call waits for all of them."""

    rank: int
    size: int

    def broadcast(self, message: bytes) -> bytes:
        """The leader's message. What the other ranks pass is ignored."""

    def add_up(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """The sum over all ranks."""


class Solo:
    """A team of one."""

    rank, size = 0, 1

    def broadcast(self, message: bytes) -> bytes:
        return message

    def add_up(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        return numbers
