"""RUN/history/ratings.json: a run's rating matches, and the curve that they give.

The rater replaces the whole file at once, so any process may read it at any time.
"""

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.versioned_json import read_stored, write_stored

RATINGS_FORMAT = 1


class Match(msgspec.Struct, frozen=True):
    """One model's games against one anchor."""

    generation: int
    anchor: int
    score: float
    """Of `generation`."""
    games: int
    effective_games: float
    simulations: int


class Rating(msgspec.Struct, frozen=True):
    """Elo above the run's first model, with a 95% interval."""

    generation: int
    time: float
    """When the model was published, in Unix seconds."""
    elo: float
    low: float
    high: float
    games: int


class History(msgspec.Struct, frozen=True):
    """The whole file. `anchors` holds generations."""

    format: int = RATINGS_FORMAT
    anchors: tuple[int, ...] = ()
    matches: tuple[Match, ...] = ()
    ratings: tuple[Rating, ...] = ()


def read_history(run: RunFolder) -> History:
    """Empty if nothing has been rated. Raises KifumillError if the file is damaged."""
    remedy = "delete it, then run `kifumill rate`"
    return read_stored(run.ratings, History, RATINGS_FORMAT, remedy) or History()


def read_ratings(run: RunFolder) -> list[Rating]:
    """The Elo curve, oldest model first."""
    return list(read_history(run).ratings)


def write_history(run: RunFolder, history: History) -> None:
    """Replace the file in one step."""
    write_stored(run.ratings, history)
