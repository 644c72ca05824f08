"""Bradley-Terry ratings from all of a run's matches at once."""

from collections.abc import Mapping, Sequence

import numpy as np

from kifumill.arena.elo import ELO_PER_LOGIT, Z_95
from kifumill.ratings.history import Match, Rating

_VIRTUAL_DRAWS = 0.5
"""Added to each match, so that a clean sweep has a finite rating."""
_MOST_STEPS = 200


def fit_ratings(matches: Sequence[Match], times: Mapping[int, float]) -> tuple[Rating, ...]:
    """`times` has each model's generation. The oldest is 0 Elo, and matches link all to it."""
    generations = sorted(times)
    signs = np.zeros((len(matches), len(generations)))
    for row, match in zip(signs, matches, strict=True):
        row[generations.index(match.generation)], row[generations.index(match.anchor)] = 1, -1
    games = np.abs(signs).T @ [match.games for match in matches]
    trials = np.array([match.effective_games for match in matches], float)
    points = trials * [match.score for match in matches] + _VIRTUAL_DRAWS / 2
    trials += _VIRTUAL_DRAWS

    signs, logits = signs[:, 1:], np.zeros(len(generations) - 1)
    for _ in range(_MOST_STEPS):  # Newton's method, with no match's odds moved by more than e
        expected = 1 / (1 + np.exp(-signs @ logits))
        information = (signs.T * trials * expected * (1 - expected)) @ signs
        step = np.linalg.solve(information, signs.T @ (points - trials * expected))
        largest = np.abs(signs @ step).max()
        logits += step / max(1.0, largest)
        if largest < 1e-6:
            break
    elos = [0.0, *(ELO_PER_LOGIT * logits).tolist()]
    margins = [
        0.0,
        *(Z_95 * ELO_PER_LOGIT * np.sqrt(np.linalg.inv(information).diagonal())).tolist(),
    ]
    return tuple(
        Rating(generation, times[generation], elo, elo - margin, elo + margin, int(count))
        for generation, elo, margin, count in zip(generations, elos, margins, games, strict=True)
    )
