"""How a game batch stores exact scores: only for the few games that have any.

`values.py` says what an exact score is.
"""

from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.records.values import Values


class ExactColumn(msgspec.Struct):
    """The exact scores of a batch's games."""

    dtype: Literal["f4"]
    lengths: list[Annotated[int, msgspec.Meta(ge=0, le=1 << 23)]]
    """(games,): each game's plies, or 0 for a game without exact scores."""
    data: bytes
    """Those games' entries back to back, as little-endian float32."""

    @classmethod
    def pack(cls, exact: Values, plies: NDArray[Any]) -> Self:
        """`exact` is (positions,), with NaN for none. `plies` is (games,), each game's length."""
        has_any = games_with_exact_scores(exact, plies)
        entries = exact[np.repeat(has_any, plies)].astype("<f4")
        return cls("f4", (plies * has_any).tolist(), entries.tobytes())

    def unpack(self, plies: NDArray[Any]) -> Values:
        """The inverse of `pack`. Raises ValueError if the column does not fit the games."""
        lengths, entries = np.array(self.lengths, np.int64), np.frombuffer(self.data, "<f4")
        fits = len(lengths) == len(plies) and ((lengths == 0) | (lengths == plies)).all()
        if not fits or lengths.sum() != len(entries):
            raise ValueError("the exact scores do not fit their games")
        exact = np.full(plies.sum(), np.nan, np.float32)
        exact[np.repeat(lengths > 0, plies)] = entries
        return exact


def games_with_exact_scores(exact: Values | None, plies: NDArray[Any]) -> NDArray[np.bool_]:
    """(games,): whether any of a game's entries in `exact` is a number."""
    if exact is None:
        return np.zeros(len(plies), np.bool_)
    owners = np.repeat(np.arange(len(plies)), plies)
    return np.bincount(owners[~np.isnan(exact)], minlength=len(plies)) > 0
