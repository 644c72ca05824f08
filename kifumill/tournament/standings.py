"""Elo with intervals from a tournament's matches, where some may be sweeps or not yet played.

A *group* is players of whom each has taken points from each other, directly or by way of others.
The games bound a difference on both sides only within a group. Between two groups every game went
one way, so that there is one bound at most.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kifumill.arena.elo import Z_95
from kifumill.arena.wilson import wilson_interval
from kifumill.ratings.fit import VIRTUAL_DRAWS, EloFit, Meeting


class Interval(NamedTuple):
    """An Elo difference with its 95% bounds. A bound is None if the games set none."""

    elo: float
    low: float | None
    high: float | None


class Standings:
    """The players are numbered from 0, and there is at least one meeting.

    `zero` is the largest group, whose mean is 0 Elo. Taking in a player that lost every game would
    make every interval as open as that player's. `ranking` has the players that games link to that
    group, from the strongest down.
    """

    def __init__(self, players: int, meetings: Sequence[Meeting]) -> None:
        took_points = np.zeros((players, players), bool)
        for player, opponent, score, _ in meetings:
            took_points[player, opponent], took_points[opponent, player] = score > 0, score < 1
        reaches = _closure(took_points)
        self._meetings, self._together = meetings, reaches & reaches.T
        met = took_points | took_points.T
        founder = int((self._together.sum(axis=1) * met.any(axis=1)).argmax())
        self.zero: list[int] = np.flatnonzero(self._together[founder]).tolist()
        linked = np.flatnonzero(_closure(met)[founder]).tolist()
        # Each player gets the virtual draws of one match in all, or short matches would shrink.
        self._fit = _Field(linked, meetings, VIRTUAL_DRAWS / (len(linked) - 1))
        self.ranking = sorted(linked, key=lambda each: -round(self._fit.lead(each, self.zero), 3))

    def elo(self, player: int) -> Interval:
        """A ranked player's distance from 0."""
        return self.lead(player, self.zero)

    def lead(self, player: int, others: Sequence[int]) -> Interval:
        """How far a ranked player is above the mean of `others`, who are of one group."""
        elo = self._fit.lead(player, others)
        if not self._together[player, others[0]]:
            return Interval(elo, *self._bounds_of_sweep(player, others))
        margin = self._fit.margin(player, others)
        return Interval(elo, elo - margin, elo + margin)

    def _bounds_of_sweep(
        self, player: int, others: Sequence[int]
    ) -> tuple[float | None, float | None]:
        """The lead if the score between the two groups were at the end of its Wilson's interval."""
        ours, theirs = self._together[player], self._together[others[0]]
        within, between = [], []
        for meeting in self._meetings:
            ends = [meeting.player, meeting.opponent]
            if ours[ends].any() and theirs[ends].any():
                between.append(meeting)
            elif ours[ends].all() or theirs[ends].all():
                within.append(meeting)
        if not between:
            return None, None
        _, upsets = wilson_interval(0, sum(each.effective_games for each in between), Z_95)
        moved = [each._replace(score=abs(each.score - upsets)) for each in between]
        field = _Field(np.flatnonzero(ours | theirs).tolist(), within + moved, virtual_draws=0)
        has_won = ours[between[0].player] == (between[0].score == 1)
        bound = field.lead(player, others)
        return (bound, None) if has_won else (None, bound)


class _Field:
    """The fit of some of the players, which the meetings among them link."""

    def __init__(
        self, players: Sequence[int], meetings: Sequence[Meeting], virtual_draws: float
    ) -> None:
        index = self._index = {player: place for place, player in enumerate(players)}
        renumbered = [
            each._replace(player=index[each.player], opponent=index[each.opponent])
            for each in meetings
            if each.player in index
        ]
        self._fit = EloFit(len(players), renumbered, virtual_draws)

    def lead(self, player: int, others: Sequence[int]) -> float:
        return float(self._weights(player, others) @ self._fit.elos)

    def margin(self, player: int, others: Sequence[int]) -> float:
        return self._fit.margin(self._weights(player, others))

    def _weights(self, player: int, others: Sequence[int]) -> np.ndarray:
        weights = np.zeros(len(self._index))
        weights[[self._index[other] for other in others]] = -1 / len(others)
        weights[self._index[player]] += 1
        return weights


def _closure(steps: np.ndarray) -> np.ndarray:
    """(players, players): whether any number of steps leads from the row's to the column's."""
    reaches = steps | np.eye(len(steps), dtype=bool)
    for middle in range(len(steps)):
        reaches |= np.outer(reaches[:, middle], reaches[middle])
    return reaches
