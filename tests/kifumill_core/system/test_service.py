"""A service and the forks of its parent. This file is the child's module too."""

import multiprocessing
import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildProcess, run_service

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def echo(parent):
    while True:
        parent.send(parent.receive(str))


def test_a_fork_can_neither_use_nor_end_a_service_nor_keep_it_alive(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *sys.path]))
    forking = multiprocessing.get_context("fork")
    has_tried, may_end = forking.Event(), forking.Event()

    def meddle():
        try:
            for call in (lambda: service.send("the fork's"), lambda: service.receive(str)):
                with pytest.raises(KifumillError, match="before a fork"):
                    call()
            service.stop()
            service.close()
        finally:
            has_tried.set()
        may_end.wait(120)

    with closing(ChildProcess("test_service")) as service:
        service.send("first")
        (fork := forking.Process(target=meddle, daemon=True)).start()
        assert has_tried.wait(60)
        service.send("second")
        assert [service.receive(str), service.receive(str)] == ["first", "second"]
        service.popen.stdin.close()  # as the parent's death does
        assert service.wait(60) and fork.is_alive()
        may_end.set()
        fork.join()
    assert fork.exitcode == 0


if __name__ == "__main__":
    run_service(echo)
