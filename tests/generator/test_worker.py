import errno
import threading

import pytest

from generator import worker
from generator.delivery import saved_games
from kifumill_core.config import Config


def open_failing(monkeypatch, folder, numbers, stop=None):
    write = saved_games.write_stored

    def failing(*arguments):
        if numbers:
            raise OSError(numbers.pop(), "cannot write")
        write(*arguments)

    monkeypatch.setattr(saved_games, "write_stored", failing)
    monkeypatch.setattr("kifumill_core.system.pauses.RETRY_SECONDS", 0)
    return worker.open_spool(Config().delivery, "", "0" * 32, folder, stop or threading.Event())


def test_a_worker_that_starts_on_a_full_disk_waits_for_room(monkeypatch, tmp_path, caplog):
    with open_failing(monkeypatch, tmp_path, [errno.ENOSPC, errno.EDQUOT]) as opened:
        assert opened.empty
    assert caplog.text.count("opening a spool is paused: the disk is full") == 1


def test_the_wait_ends_at_a_stop_and_other_faults_are_raised(monkeypatch, tmp_path):
    stop = threading.Event()
    stop.set()
    assert open_failing(monkeypatch, tmp_path, [errno.ENOSPC], stop) is None
    with pytest.raises(OSError, match="cannot write"):
        open_failing(monkeypatch, tmp_path, [errno.EIO])
