"""Work that waits out a full disk, or another fault that passes, and says so once."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from kifumill_core.system.errors import is_disk_full

Result = TypeVar("Result")

RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


class StoppedWhileFullError(Exception):
    """The process was told to stop while it waited for room."""


class Pause:
    """Why some `work` is held up, such as "play". For one thread.

    Each new reason is logged once, and so is the end of the pause. `on_change` is given the reason
    at those moments, and "" at the end.
    """

    def __init__(self, work: str, on_change: Callable[[str], object] | None = None) -> None:
        self._work, self._on_change = work, on_change
        self.reason = ""

    def update(self, reason: str) -> None:
        """Say what holds the work up now, or "" if nothing does."""
        if reason == self.reason:
            return
        self.reason = reason
        if self._on_change:
            self._on_change(reason)
        if reason:
            log.warning("%s is paused: %s", self._work, reason)
        else:
            log.warning("%s goes on", self._work)


def wait_for_room(write: Callable[[], Result], pause: Pause, stop: threading.Event) -> Result:
    """Call `write` until the disk has room for it, and give its result.

    Raises `StoppedWhileFullError` if `stop` is set first.
    """
    while True:
        try:
            result = write()
        except OSError as error:
            if not is_disk_full(error):
                raise
            pause.update("the disk is full: free some room")
            if stop.wait(RETRY_SECONDS):
                raise StoppedWhileFullError from None
        else:
            pause.update("")
            return result
