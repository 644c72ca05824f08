"""The ends of a run's histories, for readers that ask again and again."""

from functools import lru_cache

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, read_learner_history
from kifumill_core.run.ratings import Rating, read_ratings
from kifumill_core.system.errors import KifumillError

_TAIL_BYTES = 2048


def latest_models(run: RunFolder) -> list[PublishedModel]:
    """The learner's last few, oldest first."""
    return read_learner_history(run, _TAIL_BYTES)


def latest_rating(run: RunFolder) -> Rating | None:
    """None too if the ratings are damaged, which the rater reports."""
    try:
        stat = run.ratings.stat()
        return _last_rating(run, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except (FileNotFoundError, KifumillError):
        return None


@lru_cache(maxsize=1)
def _last_rating(run: RunFolder, _edition: tuple[int, int, int]) -> Rating | None:
    return next(reversed(read_ratings(run)), None)
