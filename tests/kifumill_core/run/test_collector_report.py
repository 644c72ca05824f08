"""Telling a live collector from a dead one."""

import errno
import shutil
import socket
import time
from types import SimpleNamespace

import pytest

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports import collector as collector_report
from kifumill_core.run.reports.collector import (
    CollectorReport,
    WorkerContact,
    read_collector_report,
    sight_collector,
    write_collector_report,
)
from kifumill_core.store.shards import write_lock
from kifumill_core.system.files import try_lock
from tests.delivery import game, serving, stored_ids, wait_for
from tests.trainer.collector.test_server import deliver, worker
from trainer.collector import protocol as collector_protocol
from trainer.collector import server as collector


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("lag", [-3600, 3600])
def test_a_collector_with_another_clock_is_seen_to_serve(run, monkeypatch, lag):
    clock = SimpleNamespace(time=lambda: time.time() - lag, monotonic=time.monotonic)
    monkeypatch.setattr(collector, "time", clock)
    with serving(run) as address, worker(run, address):
        wait_for(lambda: read_collector_report(run).workers)
        state, report, found = sight_collector(run, patience=120)
    assert (state, found) == ("serving", pytest.approx(lag, abs=60))
    assert report.workers[0].last_contact == pytest.approx(time.time(), abs=60)
    assert sight_collector(run).state == "stopped"


@pytest.mark.slow
def test_a_suspended_writer_pauses_the_collector_and_does_not_silence_it(run, monkeypatch):
    monkeypatch.setattr(collector_protocol, "_LOCKED_OUT_SECONDS", 0)
    with serving(run) as address, worker(run, address) as (spool, uplink):
        with write_lock(run):
            spool.add(game(0))
            wait_for(lambda: "write.lock" in read_collector_report(run).paused)
            assert sight_collector(run).state == "serving"
        deliver(spool, uplink)
    assert (stored_ids(run), read_collector_report(run).paused) == ([game(0).id], "")


def test_a_full_disk_leaves_room_to_say_so(run, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_collector_report(run, CollectorReport())
    size = (run.status / "collector.json").stat().st_size
    monkeypatch.setattr(collector_report, "write_atomic", no_room)
    workers = [WorkerContact(str(number)) for number in range(100)]
    write_collector_report(run, CollectorReport(time=5, paused="x" * 400, workers=workers))
    report = read_collector_report(run)
    assert (report.time, report.paused) == (5, "x" * 400)
    assert 0 < len(report.workers) < 100
    assert (run.status / "collector.json").stat().st_size == size


def test_the_lock_tells_a_hung_collector_from_a_killed_one(run):
    report = CollectorReport(time=time.time() - 100, serving=True, host=socket.gethostname())
    write_collector_report(run, report)
    with try_lock(run.collector_lock):
        assert sight_collector(run, patience=0.2).state == "silent"
    assert sight_collector(run).state == "stopped"


def test_a_copy_of_a_live_run_has_no_collector(run, tmp_path):
    with serving(run):
        copy = RunFolder.create(tmp_path / "copy")
        for name in ("collector.lock", "status/collector.json"):
            shutil.copy(run.path / name, copy.path / name)
        assert (sight_collector(run).state, sight_collector(copy).state) == ("serving", "stopped")
