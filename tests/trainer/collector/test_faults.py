"""Real uplinks and a real collector, while folders are hidden, copied, restored and full."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from generator.delivery import spool as spool_module
from generator.delivery import spool_lock
from generator.delivery import uplink as uplink_module
from generator.delivery.spool import Spool
from generator.delivery.target import Target
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records import game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import (
    CollectorReport,
    read_collector_report,
    write_collector_report,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport.address import Address, Notice, read_notice
from tests.delivery import (
    SCRIPTS,
    full_disk,
    game,
    games,
    hidden,
    ids,
    restore,
    serving,
    spooled_ids,
    stored_ids,
    wait_for,
)
from tests.trainer.collector.test_server import PLAIN, deliver, worker
from trainer.collector import lock as collector_lock
from trainer.collector.downloads import OfferedFiles

KEEPING = DeliverySettings(resend_seconds=0.2, keep_delivered=True)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(spool_module, "_FLUSH_SECONDS", 0.1)
    monkeypatch.setattr(spool_module, "_STOCK_SECONDS", 0.2)
    monkeypatch.setattr(uplink_module, "_HELLO_SECONDS", 0.1)
    monkeypatch.setattr(uplink_module, "_AUDIT_SECONDS", 0.5)
    monkeypatch.setattr(collector_lock, "SETTLING_SECONDS", 0.5)
    return RunFolder.create(tmp_path / "run")


def spool_each(spool, some):
    for each in some:
        spool.add(each)
        assert spool.flush()


def losses(run):
    report = wait_for(lambda: read_collector_report(run))
    return report.missing_batches, report.rejected_batches


def test_a_backlog_waits_while_its_spool_is_hidden(run, tmp_path, caplog):
    folder = tmp_path / "spool"
    with Spool(folder, run.id, PLAIN) as spool:
        spool_each(spool, games(0, 20))
    with worker(run, run.path, folder=folder) as (spool, uplink), ExitStack() as stack:
        with hidden(folder):
            stack.enter_context(serving(run))
            spool.add(game(20))
            wait_for(lambda: "cannot read the spool" in caplog.text and spool.blocked)
            assert "is not there" in spool.blocked
        deliver(spool, uplink)
    assert (stored_ids(run), losses(run)) == (ids(games(0, 21)), (0, 0))


@pytest.mark.slow
def test_a_batch_that_vanishes_is_counted_and_is_stored_if_it_comes_back(run, tmp_path):
    folder = tmp_path / "spool"
    with Spool(folder, run.id, PLAIN) as spool:
        spool_each(spool, games(0, 3))
    paths = sorted(folder.glob("outbox/*/*.kmb"))[1:]
    with worker(run, run.path, folder=folder) as (spool, uplink):
        moved = [path.rename(tmp_path / path.name) for path in paths]
        with serving(run):
            deliver(spool, uplink)
            wait_for(lambda: losses(run) == (2, 0))
            shutil.copytree(
                tmp_path, paths[0].parent, ignore=lambda *_: ["run", "spool"], dirs_exist_ok=True
            )
            wait_for(lambda: len(stored_ids(run)) == 1 + len(moved))
    assert (sorted(stored_ids(run)), losses(run)) == (sorted(ids(games(0, 3))), (0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("backup_has_the_spool", [False, True])
def test_a_worker_whose_spool_is_restored_with_the_run_loses_no_unacknowledged_game(
    run, tmp_path, monkeypatch, backup_has_the_spool
):
    monkeypatch.setattr(spool_lock, "REBUILD_SECONDS", 0.5)
    with worker(run, run.path) as (spool, uplink):
        spool.save_unfinished(games(1, 3))
        ignore = shutil.ignore_patterns(".*", *([] if backup_has_the_spool else ["spools"]))
        shutil.copytree(run.path, tmp_path / "backup", ignore=ignore)
        spool_each(spool, games(0, 2))
        with spool._writing:
            restore(tmp_path / "backup", run.path)
        with serving(run):
            deliver(spool, uplink, game(3))
            wait_for(spool.flush)
        with pytest.raises(KifumillError, match="another worker"):
            Spool(spool.folder, run.id, PLAIN)
    assert sorted(stored_ids(run)) == sorted(ids([game(0), game(1), game(3)]))
    with Spool(spool.folder, run.id, PLAIN) as heir:
        assert ids(heir.load_unfinished()) == [game(2).id]


def test_a_worker_moves_on_when_another_has_taken_its_restored_spool(run, tmp_path, monkeypatch):
    monkeypatch.setattr(spool_lock, "REBUILD_SECONDS", 0)
    with Spool.claim(run.spools, run.id, PLAIN) as spool, ExitStack() as stack:
        shutil.copytree(run.spools, tmp_path / "backup")
        spool_each(spool, [game(0)])
        with spool._writing:
            restore(tmp_path / "backup", run.spools)
            stack.enter_context(Spool.claim(run.spools, run.id, PLAIN))
        spool_each(spool, [game(1)])
    assert spooled_ids(run.spools / "spool-001") == ids(games(0, 2))


def test_another_spool_that_takes_our_place_keeps_its_saved_games(run, tmp_path):
    with Spool(tmp_path / "other", run.id, PLAIN) as other:
        other.save_unfinished([game(0)])
    with Spool(tmp_path / "ours", run.id, PLAIN) as spool:
        with spool._writing:
            restore(other.folder, spool.folder)
        assert spool.save_unfinished([game(1)])
        assert ids(spool.load_unfinished()) == [game(1).id, game(0).id]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PLAIN, KEEPING])
def test_a_run_restored_under_its_trainer_counts_its_losses_or_gets_them_again(
    run, tmp_path, settings
):
    folder = tmp_path / "spool"
    with serving(run):
        with worker(run, run.path, settings, folder) as (spool, uplink):
            deliver(spool, uplink, game(0))
            shutil.copytree(run.path, tmp_path / "backup", ignore=shutil.ignore_patterns(".*"))
            deliver(spool, uplink, game(1))
        with worker(run, run.path, settings, folder) as (spool, uplink):
            deliver(spool, uplink, game(2))
            run.path.rename(tmp_path / "displaced")
            (tmp_path / "backup").rename(run.path)
            deliver(spool, uplink, game(3))
            expected = games(0, 4) if settings.keep_delivered else [game(0), game(3)]
            wait_for(lambda: sorted(stored_ids(run)) == sorted(ids(expected)))
            wait_for(lambda: losses(run) == (4 - len(expected), 0))
        with pytest.raises(KifumillError, match="already running"), serving(run):
            pass


def test_nothing_is_stored_under_a_run_folder_that_is_hidden(run, tmp_path, caplog):
    with serving(run) as address, worker(run, address, folder=tmp_path / "s") as (spool, uplink):
        deliver(spool, uplink, game(0))
        with hidden(run.path):
            spool.add(game(1))
            wait_for(lambda: "no longer shows this run" in caplog.text)
        deliver(spool, uplink)
    assert (stored_ids(run), losses(run)) == (ids(games(0, 2)), (0, 0))


def test_a_worker_at_a_copy_of_a_live_run_waits_for_the_copys_trainer(
    run, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(uplink_module, "_AWAY_SECONDS", 0.3)
    with serving(run):
        shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
        copy = RunFolder.open(tmp_path / "copy")
        with worker(copy, copy.path) as (spool, uplink):
            spool.add(game(0))
            wait_for(lambda: "serves another copy" in caplog.text)
            assert uplink.downloads.take_assignment() is None
            with serving(copy):
                deliver(spool, uplink)
    assert (stored_ids(run), stored_ids(copy)) == ([], [game(0).id])


def test_where_locks_do_not_show_a_trainer_is_known_by_its_new_reports(run):
    notice = Notice(1, "tcp://127.0.0.1:1", "another-node")
    (run.status / "address.json").write_text(
        f'{{"format": 1, "bound": "{notice.bound}", "host": "{notice.host}"}}'
    )
    write_collector_report(run, CollectorReport())
    target, address = Target(str(run.path), PLAIN), Address.parse(notice.bound)
    assert [target.is_served_at(address) for _ in range(2)] == [False, False]
    os.utime(run.status / "collector.json", (1, 1))
    assert target.is_served_at(address)


def test_a_stopping_worker_sends_what_it_cannot_spool(run, tmp_path):
    folder = tmp_path / "spool"
    with serving(run), worker(run, run.path, folder=folder) as (spool, uplink), hidden(folder):
        spool.add(game(0))
        spool.send_from_memory()
        assert uplink.drain(120)
    assert stored_ids(run) == [game(0).id]


def test_with_no_spool_and_no_trainer_finished_games_go_to_another_spool(run, tmp_path, caplog):
    with Spool.claim(run.spools, run.id, PLAIN) as spool:
        spool.save_unfinished([game(1)])
        spool_each(spool, [game(0)])
        with spool._writing:
            shutil.rmtree(run.path)
        spool.add(game(1))
    assert not run.path.exists()
    assert spooled_ids(tmp_path / "state") == ids(games(0, 2))
    assert "start a worker with that --spool" in caplog.text


def test_games_that_can_go_nowhere_are_counted(run, tmp_path, monkeypatch):
    spool = Spool(tmp_path / "spool", run.id, PLAIN)
    spool.save_unfinished([game(0)])
    with full_disk(monkeypatch), pytest.raises(KifumillError, match=r"2 finished .* lost \(1 will"):
        spool.add(game(0))
        spool.add(game(1))
        spool.close()


def test_a_stream_of_a_newer_format_stays_in_the_spool_and_holds_up_no_other(
    run, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch, Spool(tmp_path / "spool", run.id, PLAIN) as spool:
        patch.setattr(game_batch, "GAME_BATCH_FORMAT", 3)
        spool_each(spool, games(1, 12))
    with serving(run), worker(run, run.path, folder=spool.folder) as (spool, _):
        spool.add(game(0))
        wait_for(lambda: spool.empty)
    assert stored_ids(run) == [game(0).id]
    assert len(list(spool.folder.glob("rejected/*/*.kmb"))) == 11
    assert "rejected: the batch has format 3: upgrade kifumill" in caplog.text


def test_a_model_that_cannot_be_read_is_named(run, caplog):
    run.model(0).mkdir()
    (run.model(0) / "so that it has a size").touch()
    with serving(run):
        wait_for(lambda: "do not get the newest model" in caplog.text)


def test_a_model_that_is_slow_to_read_delays_no_ack(run, monkeypatch):
    run.model(0).write_bytes(b"model")
    asked, released = threading.Event(), threading.Event()
    monkeypatch.setattr(
        OfferedFiles, "_read_model", lambda *_: asked.set() or (released.wait() and b"")
    )
    with serving(run) as address, worker(run, address) as (spool, uplink):
        try:
            assert asked.wait(120)
            deliver(spool, uplink, game(0))
        finally:
            released.set()


@pytest.mark.slow
@pytest.mark.parametrize(("soft", "hard"), [(128, 4096), (128, 128)])
def test_a_crowd_beyond_the_descriptor_limit_does_not_stop_those_connected(
    run, tmp_path, monkeypatch, soft, hard
):
    monkeypatch.setattr(uplink_module, "_AWAY_SECONDS", 0.5)
    limits = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"
    code = f"{limits}; import sys, many_workers; many_workers.collect(sys.argv[1])"
    with ExitStack() as stack:
        command = [sys.executable, "-c", code, run.path]
        process = stack.enter_context(subprocess.Popen(command, cwd=SCRIPTS))
        stack.callback(process.terminate)
        address = Address.parse(wait_for(lambda: read_notice(run)).bound)
        spool, uplink = stack.enter_context(worker(run, address, folder=tmp_path / "spool"))
        deliver(spool, uplink, game(0))
        wait_for(uplink.downloads.take_assignment)
        for _ in range(200):
            stack.enter_context(socket.create_connection(address))
        run.model(0).write_bytes(b"model")
        assert wait_for(uplink.downloads.take_model).data == b"model"
        deliver(spool, uplink, game(1))
    assert stored_ids(run) == ids(games(0, 2))
    assert bool(read_collector_report(run).refused_connections) == (hard == 128)
