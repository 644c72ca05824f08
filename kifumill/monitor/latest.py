"""The ends of a run's histories, for readers that ask again and again."""

from functools import lru_cache
from typing import NamedTuple

from kifumill_core.run.decisions import Decision, read_decisions
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, read_learner_history
from kifumill_core.run.ratings import Doubling, Rating, read_history
from kifumill_core.system.errors import KifumillError

_TAIL_BYTES = 2048


class Standing(NamedTuple):
    """The end of the Elo curve."""

    rating: Rating | None = None
    doubling: Doubling | None = None
    zero: str = ""
    """The engine that has 0 Elo. Empty: the run's first model has."""


def latest_models(run: RunFolder) -> list[PublishedModel]:
    """The learner's last few, oldest first."""
    return read_learner_history(run, _TAIL_BYTES)


def latest_standing(run: RunFolder) -> Standing:
    """Empty too if the ratings are damaged, which the rater reports."""
    try:
        stat = run.ratings.stat()
        return _standing(run, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except (FileNotFoundError, KifumillError):
        return Standing()


@lru_cache(maxsize=1)
def _standing(run: RunFolder, _edition: tuple[int, int, int]) -> Standing:
    history = read_history(run)
    rating = history.ratings[-1] if history.ratings else None
    return Standing(rating, history.doublings[-1] if history.doublings else None, history.zero)


def known_decisions(run: RunFolder) -> list[Decision]:
    """Empty too if they are damaged, which the learner reports."""
    try:
        return read_decisions(run)
    except KifumillError:
        return []
