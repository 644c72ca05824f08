"""Saying in the log how far a long job has come."""

import logging
import time
from datetime import timedelta

LOG_SECONDS = 10.0

log = logging.getLogger(__name__)


class ProgressLines:
    """Call it with how much is done, and how much there is in all. It logs every `seconds`.

    The time left goes by the pace since the last line, as a resumed job starts with a leap.
    """

    def __init__(self, description: str, seconds: float = LOG_SECONDS) -> None:
        self._description, self._seconds = description, seconds
        self._last: tuple[float, int] | None = None  # when, and how much was done

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        then, before = self._last = self._last or (now, done)
        if now - then >= self._seconds and before < done < total:
            left = timedelta(seconds=round((total - done) * (now - then) / (done - before)))
            log.info("%s: %d%%, about %s left", self._description, 100 * done // total, left)
            self._last = now, done
