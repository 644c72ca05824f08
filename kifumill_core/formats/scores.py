"""Evaluations in centipawns, and the chances to win that they stand for, on dlshogi's scale."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

SCALE = 756.0864962951762
CERTAIN = 30000
"""What dlshogi writes for a sure win. Larger scores mean the same."""


def to_values(scores: ArrayLike) -> NDArray[np.float32]:
    """NaN stays NaN."""
    clamped = np.clip(np.asarray(scores, np.float64), -CERTAIN, CERTAIN)
    return (1 / (1 + np.exp(-clamped / SCALE))).astype(np.float32)


def to_scores(values: NDArray[np.float32]) -> NDArray[np.int16]:
    """NaN becomes 0, as the formats have no way to say that there was no search."""
    chances = np.where(np.isnan(values), 0.5, values).astype(np.float64)
    with np.errstate(divide="ignore"):
        scores = SCALE * np.log(chances / (1 - chances))
    return np.rint(scores.clip(-CERTAIN, CERTAIN)).astype(np.int16)
