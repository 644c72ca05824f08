"""Search values as logits, and the column that keeps what a value is too coarse for.

A value is a chance to win in float32, in which 1 and 0 stand for a mate and nothing else does.
Near 1 it cannot tell a score of 10,000 from one of 14,000, and it never tells how far off a mate
is. So an imported game with such a score has `exact_scores`, with one entry a ply:

| entry | meaning |
|---|---|
| NaN | the value says all |
| from `LEAST_MATE` to `MATE`, either way | a mate, as YaneuraOu scores it |
| any other number | the value's logit |
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MATE = 32000
"""YaneuraOu scores a mate as this, less the plies until it."""
LEAST_MATE = 31000
_COARSE_LOGIT = 8  # up to here, a score comes back from its value to the point

# Releases up to 0.2 stored a score of -30,000 as the chance that it has at the file's scale.
_OLD_LOSS_AT_756, _OLD_LOSS_AT_600 = np.float32(5.8622393e-18), np.float32(1.9287499e-22)
_UNSURE = np.float32(1.93e-22), np.nextafter(np.float32(1), np.float32(0))

Values = NDArray[np.float32]
Logits = NDArray[np.float64]


def from_logits(logits: Logits) -> Values:
    """Only an infinite logit gives 1 or 0. NaN stays NaN."""
    with np.errstate(over="ignore"):
        values = (1 / (1 + np.exp(-logits))).astype(np.float32)
    return np.where(np.isinf(logits), values, values.clip(*_UNSURE))


def to_logits(values: Values, exact: Values | None = None) -> Logits:
    """Infinite for a mate. `exact` holds the exact scores of the same plies."""
    lost = (values <= _OLD_LOSS_AT_600) | (values == _OLD_LOSS_AT_756)
    chances = np.where(lost, 0, values).astype(np.float64)
    with np.errstate(divide="ignore"):
        logits = np.log(chances / (1 - chances))
    if exact is None:
        return logits
    return np.where((np.abs(exact) < LEAST_MATE) & ~np.isnan(values), exact, logits)


def exact_column(logits: Logits, scores: NDArray[Any]) -> Values:
    """The exact scores. Of the `scores`, only those of mates are read."""
    has_distance = (np.abs(scores) >= LEAST_MATE) & (np.abs(scores) <= MATE)
    mates = np.where(has_distance, scores, np.nan)
    large = np.where(np.abs(logits) > _COARSE_LOGIT, logits, np.nan)
    return np.where(np.isinf(logits), mates, large).astype(np.float32)


def rescale(values: Values, exact: Values | None, factor: float) -> tuple[Values, Values]:
    """The values and their exact scores, with each logit multiplied by `factor`. Mates stay."""
    logits = to_logits(values, exact) * factor
    scores = np.zeros_like(values) if exact is None else exact
    return from_logits(logits), exact_column(logits, scores)
