"""The ends of a run's histories, for readers that ask again and again."""

import os
from contextlib import suppress
from functools import lru_cache

import msgspec

from kifumill.ratings.history import Rating, history_path, read_ratings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import MALFORMED

_TAIL_BYTES = 2048


def latest_models(run: RunFolder) -> list[PublishedModel]:
    """The learner's last few, oldest first."""
    models = []
    with suppress(FileNotFoundError), (run.path / "history" / "learner.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        for line in file:
            with suppress(*MALFORMED):  # as the first will be, cut
                models.append(msgspec.json.decode(line, type=PublishedModel))
    return models


def latest_rating(run: RunFolder) -> Rating | None:
    """None too if the ratings are damaged, which the rater reports."""
    try:
        stat = history_path(run).stat()
        return _last_rating(run, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except (FileNotFoundError, KifumillError):
        return None


@lru_cache(maxsize=1)
def _last_rating(run: RunFolder, _edition: tuple[int, int, int]) -> Rating | None:
    return next(reversed(read_ratings(run)), None)
