"""Logging to the terminal, and to files that stay bounded and never stop a run."""

import logging
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

LOG_MB = 16.0
ROUTINE = {"is_routine": True}
"""As a line's `extra`, marks rates that a launcher shows itself, and so leaves out of its log."""
_OUR_PACKAGES = ("kifumill", "kifumill_core", "generator", "trainer")


class BoundedLog(logging.Handler):
    """Keeps the newest lines: half of `megabytes` in `path`, and the half before in `path`.1.

    A line that cannot be written, as on a full disk, is dropped, and the next is tried afresh.
    """

    # RotatingFileHandler will not do. It keeps the file open, so it goes on writing to one that was
    # deleted, replaced by a backup or hidden by a mount. It also measures a line in characters and
    # never cuts one, so it can pass its limit.

    def __init__(self, path: Path, megabytes: float = LOG_MB) -> None:
        super().__init__()
        self._path, self._half = path, int(megabytes * 2**20) // 2
        self.setFormatter(LineFormat(datefmt="%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record).encode(errors="replace")[: self._half - 1] + b"\n"
        with suppress(OSError):
            if self._path.stat().st_size + len(line) > self._half:
                self._path.replace(f"{self._path}.1")
        with suppress(OSError), self._path.open("ab") as file:
            file.write(line)


class LineFormat(logging.Formatter):
    """The time and the message, with the level between them if it calls for attention."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, self.datefmt)} {level}{record.message}"


def is_routine(record: logging.LogRecord) -> bool:
    """Whether a line was logged with `extra=ROUTINE`."""
    return ROUTINE.items() <= vars(record).items()


@lru_cache(maxsize=1024)
def warn_once(logger: logging.Logger, text: str) -> None:
    """For what would otherwise be said again with every message or game batch."""
    logger.warning("%s", text)


def start_logging(console: logging.Handler | None = None, *, quiet: bool = False) -> None:
    """Send the log to standard error, or to `console`. `quiet` shows warnings and errors only."""
    logging.raiseExceptions = False  # a closed pipe or a full disk is no reason for a traceback
    handler = console or logging.StreamHandler(sys.stderr)
    if handler.formatter is None:
        handler.setFormatter(LineFormat(datefmt="%H:%M:%S"))
    handler.setLevel(logging.WARNING if quiet else logging.INFO)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def log_to_file(path: Path, megabytes: float = LOG_MB) -> None:
    """Also keep the log in a bounded file, which no other process may write."""
    logging.getLogger().addHandler(BoundedLog(path, megabytes))
