"""Everything that decides a relabelled file's content, apart from its input."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import CERTAIN, to_scores

Scores = NDArray[np.int16]


class Recipe(msgspec.Struct, frozen=True):
    """A finished output is made again if this has changed."""

    models: tuple[str, ...]
    """A SHA-256 of each model, with any weights that it keeps in other files."""
    precision: str
    search: dict[str, Any] | None
    """The search's settings, or None if the labels are the network's own."""
    score_scale: float
    blend: float
    clip: int
    policy_tail: float | None
    """None unless the output is hcpe3 with new policies."""

    @property
    def simulations(self) -> int:
        """0 if there is no search."""
        return self.search["simulations"] if self.search else 0

    @property
    def writes_policy(self) -> bool:
        return self.policy_tail is not None

    def new_scores(self, old: Scores, values: NDArray[np.float32]) -> Scores:
        """From (n,) scores and chances to win, both for the side to move. Mate scores stay."""
        scores = to_scores(values, self.score_scale)
        if self.blend != 1:
            scores = np.rint(self.blend * scores + (1 - self.blend) * old).astype(np.int16)
        return np.where(is_mate(old), old, scores.clip(-self.clip, self.clip))


def is_mate(scores: Scores) -> NDArray[np.bool_]:
    """Which of the scores stand for a sure win or loss."""
    return (scores >= CERTAIN) | (scores <= -CERTAIN)
