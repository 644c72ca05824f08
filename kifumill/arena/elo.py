"""A match's score and Elo difference, with a 95% interval that respects the pairing."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from generator.matches.referee import Played
from kifumill.arena.wilson import wilson_interval

Z_95 = 1.959964
ELO_PER_LOGIT = 400 / math.log(10)


class Estimate(NamedTuple):
    """Side A's mean score, from 0 to 1, and how much the games tell of it."""

    score: float
    games: int
    effective_games: float
    """The number of independent, decisive games that would tell as much."""

    def score_interval(self) -> tuple[float, float]:
        """The lowest and highest score that the games allow, at 95%."""
        return wilson_interval(self.score * self.effective_games, self.effective_games, Z_95)

    def pooled(self, other: "Estimate") -> "Estimate":
        """Of these games and other, independent ones."""
        games = self.games + other.games
        score = (self.score * self.games + other.score * other.games) / games
        return Estimate(score, games, self.effective_games + other.effective_games)

    def elo(self, score: float) -> float:
        """A score of 0 or 1 counts as half a game short of that, which keeps this finite."""
        if math.isclose(score, round(score), abs_tol=1e-12):
            score = (score * self.games + 0.5) / (self.games + 1)
        return ELO_PER_LOGIT * math.log(score / (1 - score))


def estimate(clusters: Sequence[Sequence[float]]) -> Estimate:
    """From game scores in clusters, which are independent of each other but not within.

    The variance counts one more cluster all won and one all lost, so that it is never zero.
    """
    games, points = sum(map(len, clusters)), sum(map(sum, clusters))
    size = games / len(clusters)
    padded = [(sum(scores), len(scores)) for scores in clusters] + [(size, size), (0.0, size)]
    padded_games = games + 2 * size
    mean = (points + size) / padded_games
    variance = sum((won - mean * count) ** 2 for won, count in padded) / padded_games
    return Estimate(points / games, games, games * mean * (1 - mean) / variance)


def estimate_match(scored: Sequence[Played]) -> Estimate:
    """From the games that have a result."""
    return estimate_pairs((played.number, course(played), played.score) for played in scored)


def estimate_pairs(games: Iterable[tuple[int, Hashable, float]]) -> Estimate:
    """From each game's number, course and score.

    A pair is one cluster. So are pairs that repeat each other, since they tell nothing new.
    """
    pairs = defaultdict(list)
    for number, way, score in sorted(games, key=lambda game: game[0]):
        pairs[number // 2].append((way, score))
    clusters: defaultdict[object, list[float]] = defaultdict(list)
    for pair in pairs.values():
        ways, scores = zip(*pair, strict=True)
        clusters[ways] += scores
    return estimate(list(clusters.values()))


def course(played: Played) -> tuple[str, bytes]:
    """Equal for games that went the same way."""
    return played.game.start_sfen, played.game.move_codes.tobytes()
