"""Everything that decides a relabelled file's content, apart from its input."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import Labels
from kifumill_core.formats.scores import CERTAIN, Scores, rescaled, to_scores
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.records.values import LEAST_MATE, MATE

LeafUse = Literal["replace", "label"]


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """A finished output is made again if this has changed."""

    models: tuple[str, ...]
    """A SHA-256 of each model, with any weights that it keeps in other files. Or an engine's."""
    precision: str
    search: dict[str, Any] | None
    """The search's settings, or None if the labels are the network's own."""
    score_scale: float
    blend: float
    clip: int
    policy_tail: float | None
    """None unless the output is hcpe3 with new policies."""
    old_scale: float | None = None
    """Of the old scores, if they are blended in or kept, and it is not `score_scale`."""
    leaves: LeafUse | None = None
    """Whether a position's quiescence leaf takes its place, or only gives it its score."""
    expand: float | None = None
    """The share of the policy above which a move's child is written too."""
    writes_side_file: bool = False
    """Whether the output holds nothing but the scores."""
    keeps_entering_king: bool = False
    engine: str | None = None
    """The command, limit and options of the USI engine that gives the scores, if one does."""

    @property
    def simulations(self) -> int:
        """0 if there is no search."""
        return self.search["simulations"] if self.search else 0

    @property
    def writes_policy(self) -> bool:
        return self.policy_tail is not None

    @property
    def changes_positions(self) -> bool:
        """Whether the output has positions that the input has not."""
        return self.leaves == "replace" or self.expand is not None

    @property
    def reads_old_scores(self) -> bool:
        """Other than mates, which have no scale."""
        return self.blend != 1 or self.keeps_entering_king or self.engine is not None

    @property
    def joins_pieces(self) -> bool:
        """Whether a piece's place in the output is unknown until those before it are made."""
        return self.writes_policy or self.expand is not None

    def teacher_scores(self, labels: Labels) -> Scores:
        """(n,), for the side to move. Only a proved mate reaches `LEAST_MATE`.

        A search proves one by a chance of 0 or 1, and does not count the plies until it.
        """
        if self.engine is not None:
            return labels.scores.copy()
        scores = to_scores(labels.values, self.score_scale)
        if self.simulations:
            scores[labels.values == 1], scores[labels.values == 0] = MATE, -MATE
        return scores

    def blended(self, new: Scores, old: Scores, written: TeacherFormat) -> Scores:
        """From `teacher_scores` and the old ones, for the same side, to the output's format."""
        if self.blend == 1:
            return self.clipped(new, written)
        mixed = self.blend * new.clip(-CERTAIN, CERTAIN) + (1 - self.blend) * self._old_factor * old
        return np.rint(mixed).clip(-self._bound, self._bound).astype(np.int16)

    def clipped(self, new: Scores, written: TeacherFormat) -> Scores:
        """As `blended`, where there is no old score."""
        scores = new.clip(-self._bound, self._bound)
        if self.clip >= CERTAIN and len(mates := np.flatnonzero(np.abs(new) >= LEAST_MATE)):
            largest = MATE if written.counts_mate_plies else CERTAIN
            scores[mates] = new[mates].clip(-largest, largest)
        return scores

    def kept(self, old: Scores) -> Scores:
        """Old scores at the output's scale. Mates stay as they are."""
        if self.old_scale is None:
            return old
        return rescaled(old, self._old_factor).astype(np.int16)

    @property
    def _old_factor(self) -> float:
        return self.score_scale / (self.old_scale or self.score_scale)

    @property
    def _bound(self) -> int:
        return min(self.clip, CERTAIN - 1)


def is_mate(scores: Scores) -> NDArray[np.bool_]:
    """Which of the scores stand for a sure win or loss."""
    return (scores >= CERTAIN) | (scores <= -CERTAIN)
