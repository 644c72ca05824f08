"""A run's Elo curve, from its models' matches with each other and with an engine."""

from collections.abc import Mapping

from msgspec.structs import replace

from kifumill.ratings.fit import fit_ratings
from kifumill_core.config.rating import Rung
from kifumill_core.run.ratings import History, Match

_ENGINE = -1
"""The engine's generation in the fit. The oldest player has 0 Elo."""


def with_curve(history: History, times: Mapping[int, float]) -> History:
    """`times` has when each model that has played was published.

    The engine that was played last is the zero. A sweep only bounds a rating, so it is left out.
    """
    telling = [match for match in history.engine_matches if 0 < match.score < 1]
    zero: Rung = telling[-1].engine if telling else ""
    anchoring = [
        Match(each.generation, _ENGINE, each.score, each.games, each.effective_games, 0)
        for each in telling
        if each.engine == zero
    ]
    players = {**times, _ENGINE: 0.0} if zero else times
    ratings = fit_ratings([*history.matches, *anchoring], players)
    return replace(history, zero=zero, ratings=ratings[1:] if zero else ratings)
