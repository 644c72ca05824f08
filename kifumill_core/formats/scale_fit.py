"""The score scale at which a file's scores best foretell its results.

    table = ScoreTable()
    table.add(scores, points)  # as often as needed
    scale = table.fit()

It is the scale with the least cross-entropy between 1 / (1 + exp(-score / scale)) and the results,
which is the loss that trainers use. Positions of one game share their result, so the fit is only as
sure as the number of games makes it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGEST_SCORE = 3000
"""Larger scores are left out. They are near 0 or 1 at any usual scale, and one upset among them
would outweigh hundreds of other positions."""
LEAST_POSITIONS = 1000
"""Fewer give no fit."""
_SCALES = (1.0, 100_000.0)
_HALVINGS = 40


class ScoreTable:
    """Results by score, for any number of positions. All is for the side to move."""

    def __init__(self) -> None:
        self.scores = np.arange(-LARGEST_SCORE, LARGEST_SCORE + 1)
        self.positions = np.zeros(len(self.scores), np.int64)
        """How many have each of `scores`."""
        self.points = np.zeros(len(self.scores))
        """What they won together."""

    def add(self, scores: NDArray[Any], points: NDArray[Any]) -> None:
        """Both are (n,). A win is 1 point and a draw 0.5. A NaN in either leaves a position out."""
        scores = np.asarray(scores, np.float64)
        usable = (np.abs(scores) <= LARGEST_SCORE) & ~np.isnan(points)
        places = np.rint(scores[usable]).astype(np.intp) + LARGEST_SCORE
        self.positions += np.bincount(places, minlength=len(self.scores))
        self.points += np.bincount(places, points[usable], len(self.scores))

    def fit(self) -> float | None:
        """None with too few positions, or if higher scores do not win more, or never fail to."""
        low, high = _SCALES
        if self.positions.sum() < LEAST_POSITIONS or not self._excess(low) > 0 > self._excess(high):
            return None
        for _ in range(_HALVINGS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self._excess(middle) > 0 else (low, middle)
        return float(middle)

    def _excess(self, scale: float) -> float:
        """Above 0 if the scores promise more at this scale than the results bear out.

        It is the slope of the cross-entropy in 1 / scale, and falls as the scale grows.
        """
        chances = (1 + np.tanh(self.scores / (2 * scale))) / 2
        return float(self.scores @ (self.positions * chances - self.points))
