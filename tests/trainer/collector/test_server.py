"""The collector and real uplinks, over loopback."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import zmq

from generator.delivery.discovery import identify_run
from generator.delivery.spool import Spool
from generator.delivery.target import Target
from generator.delivery.uplink import Uplink
from kifumill.bench.games import dense_games
from kifumill.bench.ingest import measure_ingest
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.config.play import SearchSettings
from kifumill_core.formats.books.openings import OpeningBook, parse_position
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import read_collector_report
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport.address import Address, post_notice, read_notice
from kifumill_core.transport.assignment import Assignment
from kifumill_core.transport.keys import check_bind, create_keys, create_worker_keys, own_keys
from tests.delivery import (
    SAMPLES,
    SCRIPTS,
    game,
    games,
    hidden,
    ids,
    illegal_game,
    serving,
    spooled_ids,
    stored_ids,
    wait_for,
)
from trainer.collector.downloads import OfferedFiles
from trainer.collector.key_list import KeyList

PLAIN = DeliverySettings(resend_seconds=0.2)


@pytest.fixture
def run(tmp_path):
    run = RunFolder.create(tmp_path / "run")
    run.model(0).write_bytes(b"first model")
    return run


@contextmanager
def worker(run, target, settings=PLAIN, folder=None):
    with (
        Spool(folder or run.spools / "ours", run.id, settings) as spool,
        Uplink(str(target), spool, settings, "w") as uplink,
    ):
        yield spool, uplink


def deliver(spool, uplink, *some):
    for each in some:
        spool.add(each)
    assert uplink.drain(120)


def refusal(run, address, settings=PLAIN):
    """The refusal of a worker that has a game, which it must keep, and gets nothing."""
    with worker(run, address, settings) as (spool, uplink):
        spool.add(game(0))
        assert not uplink.drain(120)
        assert uplink.downloads.take_model() is uplink.downloads.take_assignment() is None
        with pytest.raises(KifumillError) as caught:
            uplink.check()
    assert spooled_ids(spool.folder) == [game(0).id]
    return str(caught.value)


@pytest.mark.slow
def test_games_go_up_and_settings_openings_and_models_come_down(run, tmp_path):
    config = Config(search=SearchSettings(simulations=7))
    openings = (parse_position("position startpos moves 7g7f"),) * 2000
    (tmp_path / "book").write_text("startpos moves 7g7f\n" * 2000)
    with (
        serving(run, config, book=OpeningBook(tmp_path / "book")) as address,
        worker(run, address) as (spool, uplink),
    ):
        assert identify_run(address, PLAIN, threading.Event()) == run.id
        assignment = wait_for(uplink.downloads.take_assignment)
        assert assignment == Assignment(config.search, config.selfplay, openings)
        assert wait_for(uplink.downloads.take_model) == (0, b"first model")
        uplink.set_report(WorkerReport(positions_per_second=2.5))
        deliver(spool, uplink, illegal_game())
        deliver(spool, uplink, *games(0, 3))
        run.model(1).write_bytes(b"second")
        assert wait_for(uplink.downloads.take_model) == (1, b"second")
        assert (uplink.is_connected, uplink.rejected_games()) == (True, 1)
    assert stored_ids(run) == ids(games(0, 3))
    assert spooled_ids(spool.folder / "rejected") == [illegal_game().id]
    (contact,) = read_collector_report(run).workers
    assert (contact.name, contact.games, contact.report) == (
        "w",
        3,
        WorkerReport(positions_per_second=2.5),
    )


@pytest.mark.slow
def test_a_worker_may_start_first_and_follows_its_trainer_to_another_port(run, tmp_path):
    stranger = RunFolder.create(tmp_path / "stranger")
    with worker(run, run.path) as (spool, uplink):
        spool.add(game(0))
        with serving(run) as old:
            deliver(spool, uplink)
        with serving(stranger, bind=old):
            post_notice(run, Address.parse(old))  # as a killed trainer leaves it
            spool.add(game(1))
            wait_for(lambda: read_collector_report(stranger).refusals)
            with serving(run):
                deliver(spool, uplink)
    assert (stored_ids(run), stored_ids(stranger)) == (ids(games(0, 2)), [])


def test_a_spool_restored_from_a_backup_loses_and_repeats_nothing(run, tmp_path):
    with Spool(tmp_path / "original", run.id, PLAIN) as spool:
        spool.add(game(0))
    shutil.copytree(tmp_path / "original", tmp_path / "backup")
    with serving(run) as address:
        for name, new in (("original", game(1)), ("backup", game(2))):
            with worker(run, address, folder=tmp_path / name) as (spool, uplink):
                deliver(spool, uplink, new)
    assert stored_ids(run) == ids(games(0, 3))


def test_a_download_that_makes_no_headway_delays_no_ack(run, monkeypatch):
    asked = []
    monkeypatch.setattr(OfferedFiles, "chunk", lambda _, fetch, now: asked.append(fetch))
    with serving(run) as address, worker(run, address) as (spool, uplink):
        wait_for(lambda: asked)
        deliver(spool, uplink, game(0))
        assert uplink.downloads.take_assignment() is None


def test_a_second_collector_and_a_taken_port_are_refused(run, tmp_path):
    with serving(run) as address:
        with pytest.raises(KifumillError, match="already running"), serving(run):
            pass
        assert read_notice(run).bound == address
        other = RunFolder.create(tmp_path / "other")
        with pytest.raises(KifumillError, match="cannot listen"), serving(other, bind=address):
            pass


def test_a_spool_of_another_run_is_refused(run, tmp_path):
    with serving(RunFolder.create(tmp_path / "other")) as address:
        assert "another run" in refusal(run, address)


def test_a_trainer_of_another_version_is_named(run):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        port = router.bind_to_random_port("tcp://127.0.0.1")
        router.rcvtimeo, router.linger = 120_000, 0
        reply = threading.Thread(
            target=lambda: router.send_multipart([router.recv_multipart()[0], b"KMW\0\x09\0"])
        )
        reply.start()
        assert "protocol 9 and this side protocol 2" in refusal(run, f"tcp://127.0.0.1:{port}")
        reply.join()


def test_a_key_made_while_the_trainer_runs_is_admitted(run, tmp_path):
    create_keys(tmp_path / "keys")
    assert (tmp_path / "keys" / "worker.key_secret").stat().st_mode & 0o077 == 0
    with pytest.raises(KifumillError, match="holds keys already"):
        create_keys(tmp_path / "keys")
    with serving(run, Config(delivery=DeliverySettings(keys=str(tmp_path / "keys")))) as address:
        create_worker_keys(tmp_path / "guest", tmp_path / "keys")
        with worker(run, address, DeliverySettings(keys=str(tmp_path / "guest"))) as (
            spool,
            uplink,
        ):
            deliver(spool, uplink, game(0))
            assert wait_for(uplink.downloads.take_model).generation == 0


def test_a_deleted_key_shuts_out_a_worker_that_is_connected_and_no_other(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr("trainer.collector.gate._KEY_SECONDS", 0.05)
    create_keys(tmp_path / "keys")
    entry = create_worker_keys(tmp_path / "guest", tmp_path / "keys")
    ours, theirs = (DeliverySettings(keys=str(tmp_path / name)) for name in ("keys", "guest"))
    with (
        serving(run, Config(delivery=ours)) as address,
        worker(run, address, ours) as own,
        worker(run, address, theirs, tmp_path / "spool") as (spool, guest),
    ):
        deliver(*own, game(0))
        deliver(spool, guest, game(1))
        entry.unlink()
        with pytest.raises(KifumillError, match="does not list the key"):
            wait_for(guest.check, 60)
        deliver(*own, game(2))
    assert stored_ids(run) == ids(games(0, 3))


def test_keys_that_are_out_of_reach_are_not_taken_for_deleted(tmp_path):
    create_keys(folder := tmp_path / "keys")
    listed, key = KeyList(folder, lambda _: None), own_keys(folder, "worker").public
    with hidden(folder):
        assert listed.callback("", key) and not listed.callback("", b"0" * 40)
        assert [listed.has_revoked() for _ in range(3)] == [False] * 3
    shutil.rmtree(folder / "allowed")
    assert [listed.has_revoked() for _ in range(3)] == [False, True, False]
    assert not listed.callback("", key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer_keys", "worker_keys", "reason"),
    [
        ("keys", "unlisted", "does not list the key"),
        ("keys", "foreign", "is not its key"),
        ("keys", "", "pass --keys"),
        ("", "keys", "runs without keys"),
    ],
)
def test_a_worker_with_the_wrong_keys_is_told_why(run, tmp_path, trainer_keys, worker_keys, reason):
    create_keys(tmp_path / "keys")
    create_keys(tmp_path / "foreign")
    create_worker_keys(tmp_path / "unlisted", tmp_path / "keys").unlink()
    ours, theirs = (
        DeliverySettings(keys=name and str(tmp_path / name)) for name in (worker_keys, trainer_keys)
    )
    with serving(run, Config(delivery=theirs)) as address:
        assert reason in refusal(run, address, ours)
    assert stored_ids(run) == []


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "[2001:db8::1]", "node.invalid", "127.0.0.1.invalid"]
)
def test_beyond_loopback_both_ends_need_keys_or_insecure(run, host):
    """Only the checks run here: no socket is opened."""
    address = f"tcp://{host}:5555"
    post_notice(run, Address.parse(address))
    for check in (
        check_bind,
        Target,
        lambda _, settings: Target(str(run.path), settings).address(),
    ):
        with pytest.raises(KifumillError, match="--insecure"):
            check(address, PLAIN)
        assert check(address, DeliverySettings(insecure=True))


@pytest.mark.parametrize(
    "bind",
    ["tcp://*:1", "tcp://0.0.0.0:1", "tcp://127.0.0.1:1;192.0.2.1:1", "tcp://[::1]:99999", "1"],
)
def test_wildcards_and_odd_addresses_do_not_pass_for_loopback(bind):
    with pytest.raises(KifumillError):
        check_bind(bind, PLAIN)


def test_the_sample_notice_leads_to_the_trainers_node(run):
    shutil.copy(SAMPLES / "address-1.json", run.status / "address.json")
    assert read_notice(run).address_from("elsewhere") == Address("node.invalid", 5555)
    assert read_notice(run).address_from("node.invalid") == Address("127.0.0.1", 5555)


def test_the_ingest_benchmark_counts_what_was_stored():
    some = dense_games(6, plies=20)
    result = measure_ingest(some, 0)
    assert result.positions == sum(map(len, some))
    assert result.policy_moves_per_position > 20


@pytest.mark.slow
def test_a_model_is_downloaded_once_for_each_simulated_node():
    options = ["--workers", "24", "--nodes", "4", "--model-mb", "2", "--seconds", "0"]
    command = [sys.executable, SCRIPTS / "many_workers.py", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert (int(result["downloads"]), result["lost"], result["stored_twice"]) == (4, 0, 0)


@pytest.mark.slow
def test_256_workers_are_all_served_in_flat_memory():
    command = [sys.executable, SCRIPTS / "many_workers.py", "--seconds", "3"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert finished.returncode == 0, finished.stdout
    assert json.loads(finished.stdout)["games"] >= 256 * 16
