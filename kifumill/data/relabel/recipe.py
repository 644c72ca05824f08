"""Everything that decides a relabelled file's content, apart from its input."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import CERTAIN, Scores, to_scores
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.records.values import MATE


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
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
    old_scale: float | None = None
    """Of the old scores, if they are blended in and it is not `score_scale`."""

    @property
    def simulations(self) -> int:
        """0 if there is no search."""
        return self.search["simulations"] if self.search else 0

    @property
    def writes_policy(self) -> bool:
        return self.policy_tail is not None

    def new_scores(
        self, old: Scores, values: NDArray[np.float32], written: TeacherFormat
    ) -> Scores:
        """From (n,) scores and chances to win, both for the side to move. Mate scores stay.

        A new score is a mate only if a search gave a chance of 0 or 1. The search does not count
        the plies until the mate, so `written`, the output's format, gets its largest mate score.
        """
        scores, bound = to_scores(values, self.score_scale), min(self.clip, CERTAIN - 1)
        if self.blend != 1:
            share = (1 - self.blend) * self.score_scale / (self.old_scale or self.score_scale)
            scores = np.rint(self.blend * scores + share * old).clip(-bound, bound).astype(np.int16)
        scores = scores.clip(-bound, bound)
        if self.simulations and self.blend == 1 and self.clip >= CERTAIN:
            mate = MATE if written.counts_mate_plies else CERTAIN
            scores[values == 1], scores[values == 0] = mate, -mate
        return np.where(is_mate(old), old, scores)


def is_mate(scores: Scores) -> NDArray[np.bool_]:
    """Which of the scores stand for a sure win or loss."""
    return (scores >= CERTAIN) | (scores <= -CERTAIN)
