"""RUN/history/ratings.json: a run's rating matches, and the curve that they give.

The rater replaces the whole file at once, so any process may read it at any time. Format 2 adds
the doublings, the matches against engines, `zero`, `positions` and `unfinished`.
"""

import msgspec

from kifumill_core.config.rating import Rung
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.versioned_json import read_stored, write_stored

RATINGS_FORMAT = 2


class Match(msgspec.Struct, frozen=True):
    """One model's games against an earlier one."""

    generation: int
    anchor: int
    score: float
    """Of `generation`."""
    games: int
    effective_games: float
    simulations: int


class EngineMatch(msgspec.Struct, frozen=True):
    """One model's games against a rung of the ladder."""

    generation: int
    engine: Rung
    score: float
    """Of the model."""
    games: int
    effective_games: float
    simulations: int


class Rating(msgspec.Struct, frozen=True):
    """Elo above the curve's zero, with a 95% interval."""

    generation: int
    time: float
    """When the model was published, in Unix seconds."""
    elo: float
    low: float
    high: float
    games: int


class Doubling(msgspec.Struct, frozen=True, kw_only=True):
    """What a doubling of the run's games gained, by one direct match, with a 95% interval.

    Games are counted by their positions. The two models seldom lie exactly one doubling apart, so
    the match's Elo is divided by the number of doublings between them.
    """

    generation: int
    positions: int
    """That the run held when the model was published."""
    step: int
    """The learner's. 0 for a model from elsewhere."""
    earlier: int
    """The generation that it played."""
    earlier_positions: int
    elo: float
    low: float
    high: float
    games: int

    def __str__(self) -> str:
        return (
            f"{self.elo:+.0f} Elo in the last doubling of games (95% interval {self.low:+.0f} to "
            f"{self.high:+.0f}; model {self.generation} against {self.earlier})"
        )


class History(msgspec.Struct, frozen=True):
    """The whole file. `anchors` holds generations. It, `ratings` and `doublings` are in order."""

    format: int = RATINGS_FORMAT
    anchors: tuple[int, ...] = ()
    matches: tuple[Match, ...] = ()
    ratings: tuple[Rating, ...] = ()
    doublings: tuple[Doubling, ...] = ()
    engine_matches: tuple[EngineMatch, ...] = ()
    zero: Rung = ""
    """The engine that has 0 Elo. Empty: the run's first model has."""
    positions: dict[int, int] = {}
    """By generation, the run's positions when a model that the learner did not make was newest."""
    unfinished: Match | None = None
    """The rounds so far of a doubling's match. They count nowhere until it is over."""


def read_history(run: RunFolder) -> History:
    """Empty if nothing has been rated. Raises KifumillError if the file is damaged."""
    remedy = "delete it, then run `kifumill rate`"
    return read_stored(run.ratings, History, RATINGS_FORMAT, remedy) or History()


def read_ratings(run: RunFolder) -> list[Rating]:
    """The Elo curve, oldest model first."""
    return list(read_history(run).ratings)


def write_history(run: RunFolder, history: History) -> None:
    """Replace the file in one step."""
    write_stored(run.ratings, msgspec.structs.replace(history, format=RATINGS_FORMAT))
