"""Evaluations in centipawns, and the chances to win that they stand for.

value = 1 / (1 + exp(-score / scale)). Both are from the same side's point of view.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kifumill_core.system.errors import KifumillError

SCALE = 756.0864962951762
"""dlshogi's, and the custom of hcpe and hcpe3. Text records and USI scores have it too."""
PSV_SCALE = 600.0
"""The custom of YaneuraOu's formats."""
CERTAIN = 30000
"""What dlshogi writes for a sure win. Larger scores mean the same."""
_SCALES = (1, 10_000)
_YANEURAOU_FORMATS = (".psv", ".bin", ".pack")


def default_scale(extension: str | None) -> float:
    """The scale that is the custom in a format, which is named as in `.psv`."""
    return PSV_SCALE if extension in _YANEURAOU_FORMATS else SCALE


def given_scale(scale: float | None) -> float | None:
    """Check what a user gave with `--score-scale`. None stays None: each file then has its own."""
    return None if scale is None else check_scale(scale)


def check_scale(scale: float | None) -> float:
    """The scale that a user gave with `--score-scale`, or the default for None."""
    if scale is None:
        return SCALE
    if not _SCALES[0] <= scale <= _SCALES[1]:
        raise KifumillError(
            f"--score-scale {scale:g} is not between {_SCALES[0]} and {_SCALES[1]:,}: "
            "the custom is 756.09 in hcpe and hcpe3, and 600 in PSV"
        )
    return scale


def to_values(scores: ArrayLike, scale: float = SCALE) -> NDArray[np.float32]:
    """Chances to win, in the shape of `scores`. NaN stays NaN."""
    clamped = np.clip(np.asarray(scores, np.float64), -CERTAIN, CERTAIN)
    # A mate is as sure at a large scale as at the default one.
    logits = clamped / np.where(np.abs(clamped) == CERTAIN, min(scale, SCALE), scale)
    with np.errstate(over="ignore"):
        return (1 / (1 + np.exp(-logits))).astype(np.float32)


def to_scores(values: NDArray[np.float32], scale: float = SCALE) -> NDArray[np.int16]:
    """Whole scores within `CERTAIN`, in the shape of `values`. NaN becomes 0."""
    chances = np.where(np.isnan(values), 0.5, values).astype(np.float64)
    with np.errstate(divide="ignore"):
        scores = scale * np.log(chances / (1 - chances))
    return np.rint(scores.clip(-CERTAIN, CERTAIN)).astype(np.int16)


def game_values(scores: ArrayLike, scale: float = SCALE) -> NDArray[np.float32]:
    """`to_values` for one game's (plies,) scores. If none differs from 0, all are NaN.

    Programs write 0 where they have no score, and no real game is dead level at every move.
    """
    values = to_values(scores, scale)
    return values if np.nan_to_num(scores).any() else np.full_like(values, np.nan)


def game_scores(values: NDArray[np.float32], scale: float = SCALE) -> NDArray[np.int16]:
    """`to_scores` for one game's (plies,) values, such that `game_values` reads them back.

    If all the values round to 0, the first is written as 1, which shows that there are some.
    """
    scores = to_scores(values, scale)
    if not scores.any():
        scores[np.flatnonzero(~np.isnan(values))[:1]] = 1
    return scores
