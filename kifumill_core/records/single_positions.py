"""Many games of one move, as columns. A `Game` for each would cost more than all else in import."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class SinglePositions(NamedTuple):
    """n legal teacher positions. The move, if there is one, is also the policy target."""

    records: NDArray[np.int64]
    """(n,): the place of each in its file, from 1."""
    sfens: list[str]
    move_codes: NDArray[np.uint16]
    """(n,): Apery codes in real coordinates. 0 is no move."""
    search_values: NDArray[np.float32]
    """(n,): the mover's chance to win, or NaN."""
    winners: NDArray[np.uint8]
    """(n,): 0 for a draw, 1 for Black, 2 for White."""
    mates: NDArray[np.bool_]
    """(n,): whether the move mates."""
    exact_scores: NDArray[np.float32]
    """(n,): as in `Game`."""

    def without_first(self, count: int) -> "SinglePositions":
        """The positions from index `count` on."""
        columns: list[Any] = list(self)
        return SinglePositions(*(column[count:] for column in columns))
