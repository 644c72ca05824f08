import errno
import threading

import pytest

from kifumill_core.system import pauses
from kifumill_core.system.pauses import Pause, StoppedWhileFullError, wait_for_room


def failing(*numbers):
    errors = [OSError(number, "no") for number in numbers]

    def write():
        if errors:
            raise errors.pop()
        return "written"

    return write


def test_a_write_waits_for_room_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(pauses, "RETRY_SECONDS", 0)
    reasons = []
    write = failing(errno.ENOSPC, errno.EDQUOT, errno.ENOSPC)
    assert wait_for_room(write, Pause("play", reasons.append), threading.Event()) == "written"
    assert reasons == ["the disk is full: free some room", ""]
    assert caplog.messages == [f"play is paused: {reasons[0]}", "play goes on"]


def test_a_stop_or_another_error_ends_the_wait():
    stop = threading.Event()
    with pytest.raises(PermissionError):
        wait_for_room(failing(errno.EACCES), Pause("play"), stop)
    stop.set()
    with pytest.raises(StoppedWhileFullError):
        wait_for_room(failing(errno.ENOSPC), Pause("play"), stop)
