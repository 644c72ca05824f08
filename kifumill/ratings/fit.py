"""Bradley-Terry ratings from all of a run's or a tournament's matches at once.

A run's model meets only a few anchors, so its matches form a sparse graph. Eliminating the newest
model first adds almost no edges to it, and the whole fit takes time in proportion to the matches.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kifumill.arena.elo import ELO_PER_LOGIT, Z_95
from kifumill_core.run.ratings import Match, Rating

VIRTUAL_DRAWS = 0.5
"""Added to a match, so that a clean sweep has a finite rating."""
_MOST_STEPS = 200


class Meeting(NamedTuple):
    """All the games between two players, who are numbered from 0."""

    player: int
    opponent: int
    score: float
    """Of `player`, from 0 to 1."""
    effective_games: float


class EloFit:
    """The likeliest `elos` of the players. Player 0 has 0, and meetings link all to it."""

    def __init__(
        self, players: int, meetings: Sequence[Meeting], virtual_draws: float = VIRTUAL_DRAWS
    ) -> None:
        ours, theirs, scores, games = map(np.array, zip(*meetings, strict=True))
        points, trials = games * scores + virtual_draws / 2, games + virtual_draws
        logits = np.zeros(players)
        for _ in range(_MOST_STEPS):  # Newton's method, with no match's odds moved by more than e
            expected = 1 / (1 + np.exp(logits[theirs] - logits[ours]))
            information = _Information(players, ours, theirs, trials * expected * (1 - expected))
            surplus = points - trials * expected
            step = information.solve(
                np.bincount(ours, surplus, players) - np.bincount(theirs, surplus, players)
            )
            largest = np.abs(step[ours] - step[theirs]).max()
            logits += step / max(1.0, largest)
            if largest < 1e-6:
                break
        self.elos, self._information = ELO_PER_LOGIT * logits, information

    def margins(self) -> np.ndarray:
        """Half the width of each player's 95% interval, for its distance from player 0."""
        return Z_95 * ELO_PER_LOGIT * np.sqrt(self._information.variances())

    def margin(self, weights: np.ndarray) -> float:
        """The same for `weights @ elos`, such as the difference between two players."""
        return Z_95 * ELO_PER_LOGIT * math.sqrt(weights @ self._information.solve(weights))


def fit_ratings(matches: Sequence[Match], times: Mapping[int, float]) -> tuple[Rating, ...]:
    """`times` has each model's generation. The oldest is 0 Elo, and matches link all to it."""
    generations = sorted(times)
    index = {generation: number for number, generation in enumerate(generations)}
    meetings, games = [], dict.fromkeys(generations, 0)
    for match in matches:
        ours, theirs = index[match.generation], index[match.anchor]
        meetings.append(Meeting(ours, theirs, match.score, match.effective_games))
        games[match.generation] += match.games
        games[match.anchor] += match.games
    fit = EloFit(len(generations), meetings)
    figures = zip(generations, fit.elos.tolist(), fit.margins().tolist(), strict=True)
    return tuple(
        Rating(generation, times[generation], elo, elo - margin, elo + margin, games[generation])
        for generation, elo, margin in figures
    )


class _Information:
    """The Fisher information, which is the graph's Laplacian, factored. Model 0 is held at 0.

    After elimination, each model is a weighted mean of some earlier ones, plus noise of its own.
    """

    def __init__(
        self, models: int, ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray
    ) -> None:
        links: list[dict[int, float]] = [{} for _ in range(models)]  # each model's, to earlier ones
        ends = np.maximum(ours, theirs).tolist(), np.minimum(ours, theirs).tolist()
        for later, earlier, weight in zip(*ends, weights.tolist(), strict=True):
            if later > earlier:
                links[later][earlier] = links[later].get(earlier, 0.0) + weight
        self._links, self._totals = links, [0.0] * models
        for model in range(models - 1, 0, -1):
            neighbours = links[model].items()
            self._totals[model] = total = sum(links[model].values())
            for later, weight in neighbours:
                row, share = links[later], weight / total
                for earlier, other_weight in neighbours:
                    if later > earlier:
                        row[earlier] = row.get(earlier, 0.0) + share * other_weight

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        links, totals, values = self._links, self._totals, gradient.tolist()
        for model in range(len(links) - 1, 0, -1):
            values[model] /= totals[model]
            for earlier, weight in links[model].items():
                values[earlier] += weight * values[model]
        values[0] = 0.0
        for model in range(1, len(links)):
            for earlier, weight in links[model].items():
                values[model] += weight / totals[model] * values[earlier]
        return np.array(values)

    def variances(self) -> np.ndarray:
        """The inverse's diagonal, from its entries along the links alone (Takahashi's method)."""
        covariances = [{0: 0.0}]  # each model's, with itself and with those that it is linked to
        for model in range(1, len(self._links)):
            total = self._totals[model]
            shares = [(earlier, weight / total) for earlier, weight in self._links[model].items()]
            row = {
                one: sum(share * covariances[max(one, two)][min(one, two)] for two, share in shares)
                for one, _ in shares
            }
            row[model] = 1 / total + sum(share * row[earlier] for earlier, share in shares)
            covariances.append(row)
        return np.array([row[model] for model, row in enumerate(covariances)])
