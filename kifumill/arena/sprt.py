"""A sequential probability ratio test on pairs of games: is A `elo1` stronger, or only `elo0`?

A pair scores 0, 1/4, 1/2, 3/4 or 1. Each hypothesis fixes the mean of that score, and is given the
distribution with that mean under which the pairs so far are most likely (a generalised SPRT).
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from generator.matches.referee import Played
from kifumill.arena.elo import ELO_PER_LOGIT, course
from kifumill_core.system.errors import KifumillError

MOST_ELO = 1000
_HALVINGS = 30

Verdict = Literal["elo0", "elo1"]


@dataclass(frozen=True)
class Sprt:
    """`alpha` is the chance of accepting `elo1` when `elo0` is true, and `beta` the reverse."""

    elo0: float
    elo1: float
    alpha: float = 0.05
    beta: float = 0.05

    def __post_init__(self) -> None:
        if not -MOST_ELO <= self.elo0 < self.elo1 <= MOST_ELO:
            raise KifumillError(
                f"--sprt {self.elo0:g} {self.elo1:g} is no range: give the lower Elo first, "
                f"and both within {MOST_ELO:,} of 0, as in --sprt 0 30"
            )
        if not (0 < self.alpha < 0.5 and 0 < self.beta < 0.5):
            raise KifumillError("--alpha and --beta are error rates: give each above 0, below 0.5")

    @property
    def bounds(self) -> tuple[float, float]:
        """The log-likelihood ratios at which `elo0` and `elo1` are accepted."""
        return math.log(self.beta / (1 - self.alpha)), math.log((1 - self.beta) / self.alpha)

    def llr(self, pairs: Mapping[float, int]) -> float:
        """The log-likelihood ratio of `elo1` to `elo0`, from how many pairs had each score."""
        low, high = (1 / (1 + math.exp(-elo / ELO_PER_LOGIT)) for elo in (self.elo0, self.elo1))
        return _misfit(pairs, low) - _misfit(pairs, high)

    def verdict(self, llr: float) -> Verdict | None:
        """The hypothesis that is accepted at this ratio, if either is."""
        lower, upper = self.bounds
        return "elo0" if llr <= lower else "elo1" if llr >= upper else None


def _misfit(pairs: Mapping[float, int], mean: float) -> float:
    """The log-likelihood that is lost by holding the pairs' distribution to `mean`.

    The best such distribution divides each score's frequency by 1 + tilt x (score - mean). At the
    ends of the tilt's range, the remaining probability lies on a score of 0 or 1 that no pair had.
    """
    gaps = [(score - mean, count) for score, count in pairs.items()]
    low, high = -1 / (1 - mean), 1 / mean
    for _ in range(_HALVINGS):
        tilt = (low + high) / 2
        if sum(count * gap / (1 + tilt * gap) for gap, count in gaps) > 0:
            low = tilt
        else:
            high = tilt
    return sum(count * math.log1p(tilt * gap) for gap, count in gaps)


class SprtTally:
    """Takes games as they end, and counts pairs in the order in which they began.

    The first games to end are the short ones, which are no fair sample. A pair with a discarded
    game is passed over, and so is one that repeats another move for move.
    """

    def __init__(self, sprt: Sprt) -> None:
        self.sprt, self.llr = sprt, 0.0
        self.verdict: Verdict | None = None
        self.pairs: Counter[float] = Counter()
        """How many pairs had each score."""
        self.games_reached = 0
        """The games with a lower number are counted or passed over."""
        self._waiting: dict[int, Played] = {}
        self._courses: set[object] = set()

    def add(self, played: Played) -> None:
        """The verdict never changes once it is given."""
        self._waiting[played.number] = played
        while not self.verdict:
            numbers = self.games_reached, self.games_reached + 1
            if not all(number in self._waiting for number in numbers):
                return
            self.games_reached += 2
            self._count(*map(self._waiting.pop, numbers))

    def _count(self, first: Played, second: Played) -> None:
        courses = course(first), course(second)
        if first.game.has_result and second.game.has_result and courses not in self._courses:
            self._courses.add(courses)
            self.pairs[(first.score + second.score) / 2] += 1
            self.llr = self.sprt.llr(self.pairs)
            self.verdict = self.sprt.verdict(self.llr)
