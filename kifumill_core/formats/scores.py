"""Evaluations in centipawns, and the chances to win that they stand for.

value = 1 / (1 + exp(-score / scale)). Both are from the same side's point of view.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kifumill_core.records.game import Game
from kifumill_core.records.values import (
    LEAST_MATE,
    MATE,
    Logits,
    Values,
    exact_column,
    from_logits,
    to_logits,
)
from kifumill_core.system.errors import KifumillError

SCALE = 756.0864962951762
"""dlshogi's, and the custom of hcpe and hcpe3. Text records and USI scores have it too."""
PSV_SCALE = 600.0
"""The custom of YaneuraOu's formats."""
CERTAIN = 30000
"""What dlshogi writes for a mate. Larger scores are mates too, and no smaller one is."""
LONGEST_MATE = 246  # in plies: YaneuraOu takes a lower score for no mate
_SCALES = (1, 10_000)

Scores = NDArray[np.int16]


def given_scale(scale: float | None, option: str = "--score-scale") -> float | None:
    """Check what a user gave with that option. None stays None: each file then has its own."""
    if scale is not None and not _SCALES[0] <= scale <= _SCALES[1]:
        raise KifumillError(
            f"{option} {scale:g} is not between {_SCALES[0]} and {_SCALES[1]:,}: "
            "the custom is 756.09 in hcpe and hcpe3, and 600 in PSV"
        )
    return scale


def rescaled(scores: NDArray[np.floating | np.integer], factor: float) -> NDArray[np.float32]:
    """Whole scores. A mate keeps its distance, nothing else becomes one, and NaN stays NaN."""
    numbers = scores.astype(np.float64)
    scaled = (numbers * factor).clip(1 - CERTAIN, CERTAIN - 1)
    return np.rint(np.where(np.abs(numbers) >= CERTAIN, numbers, scaled)).astype(np.float32)


def to_values(scores: ArrayLike, scale: float = SCALE) -> Values:
    """Chances to win, in the shape of `scores`. Only a mate gives 1 or 0. NaN stays NaN."""
    return from_logits(_logits(np.asarray(scores, np.float64), scale))


def exact_scores(scores: ArrayLike, scale: float) -> Values:
    """What `to_values` loses of large scores and of mates, as a game's `exact_scores`."""
    numbers = np.asarray(scores, np.float64)
    return exact_column(_logits(numbers, scale), numbers)


def _logits(scores: NDArray[np.float64], scale: float) -> Logits:
    return np.where(np.abs(scores) >= CERTAIN, np.copysign(np.inf, scores), scores / scale)


def to_scores(values: Values, scale: float = SCALE, exact: Values | None = None) -> Scores:
    """Whole scores, in the shape of `values`. Only a mate reaches `CERTAIN`. NaN becomes 0.

    `exact` holds the exact scores of the same plies.
    """
    logits = to_logits(values, exact)
    bound = np.where(np.isinf(logits), CERTAIN, CERTAIN - 1)
    scores = np.where(np.isnan(logits), 0, scale * logits)
    return np.rint(np.minimum(np.maximum(scores, -bound), bound)).astype(np.int16)


def game_values(scores: ArrayLike, scale: float = SCALE) -> Values:
    """`to_values` for one game's (plies,) scores. If none differs from 0, all are NaN.

    Programs write 0 where they have no score, and no real game is dead level at every move.
    """
    values = to_values(scores, scale)
    return values if np.nan_to_num(scores).any() else np.full_like(values, np.nan)


def game_scores(values: Values, scale: float = SCALE, exact: Values | None = None) -> Scores:
    """`to_scores` for one game's (plies,) values, such that `game_values` reads them back.

    If all the values round to 0, the first is written as 1, which shows that there are some.
    """
    scores = to_scores(values, scale, exact)
    if not scores.any():
        scores[np.flatnonzero(~np.isnan(values))[:1]] = 1
    return scores


def yaneuraou_mates(game: Game) -> Scores:
    """(plies,): `MATE` less the plies until the mate, for each ply whose value is a mate.

    The plies are those of the file that the game came from, or else those that the game took to
    end in that mate. Where neither tells, they count as 0. The sign is left to the caller.
    """
    plies_left = np.arange(len(game), 0, -1)
    # The side that mates is to move when an odd number of plies is left.
    came_true = (game.ending == "mate") & ((plies_left % 2 == 1) == (game.search_values > 0.5))
    played = MATE - np.where(came_true, np.minimum(plies_left, LONGEST_MATE), 0)
    if (exact := game.exact_scores) is None:
        return played.astype(np.int16)
    had_distance = (np.abs(exact) >= LEAST_MATE) & (np.abs(exact) <= MATE)
    return np.where(had_distance, np.abs(exact), played).astype(np.int16)
