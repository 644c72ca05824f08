"""Another user of the machine, at either end of a loopback port that the test has opened."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from generator.delivery import uplink as uplink_module
from generator.delivery.discovery import identify_run
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import read_collector_report
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import peers, wire
from kifumill_core.transport.address import Address, post_notice
from kifumill_core.transport.keys import create_keys
from tests.delivery import game, serving, stored_ids, wait_for
from tests.trainer.collector.test_server import PLAIN, deliver, refusal, worker

OPEN = DeliverySettings(resend_seconds=0.2, insecure=True)
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's child")

RELAY = """
import contextlib, encodings.idna, os, socket, sys, threading

def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)

user, near_port, far_port = map(int, sys.argv[1:])
os.setuid(user)
listener = socket.create_server(("127.0.0.1", near_port))
print(listener.getsockname()[1], flush=True)
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", far_port))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=pump, args=pair).start()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(uplink_module, "_HELLO_SECONDS", 0.1)
    run = RunFolder.create(tmp_path / "run")
    run.model(0).write_bytes(b"private model")
    return run


@pytest.fixture
def stranger(monkeypatch):
    """Another user's uid. Without root it is our own, and kifumill is told that it has another."""
    if os.geteuid() == 0:
        return NOBODY
    monkeypatch.setattr(peers, "own_user", lambda: os.geteuid() + 1)
    return os.geteuid()


@contextmanager
def relay(user, address, port=0):
    """As an ssh tunnel does, it leads to `address` through sockets of `user`. Gives its own."""
    arguments = map(str, (user, port, Address.parse(address).port))
    command = [sys.executable, "-S", "-c", RELAY, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            yield f"tcp://127.0.0.1:{int(child.stdout.readline())}"
        finally:
            child.kill()


@pytest.mark.slow
def test_another_user_gets_no_model_and_adds_no_game(run, stranger, caplog):
    with (
        serving(run) as address,
        relay(stranger, address) as theirs,
        worker(run, theirs, OPEN) as (spool, uplink),
    ):
        spool.add(game(0))
        spool.flush()
        wait_for(lambda: read_collector_report(run).refusals >= 2 or stored_ids(run))
        assert uplink.downloads.take_model() is uplink.downloads.take_assignment() is None
    assert stored_ids(run) == []
    assert f"refused another user of this machine ({peers.user_name(stranger)})" in caplog.text


def frame(flags, body):
    return bytes([flags | 2]) + len(body).to_bytes(8) + body


def raw_requests(run, number):
    """ZMTP's greeting and READY, and then a batch and a request for the model."""
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
    ready = frame(4, b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER")
    batch_id, batch = wire.GameBatchId(bytes([number]) * 16, 1), encode_game_batch([game(number)])
    fetch = wire.Fetch(wire.FileOffer.of(b"private model").sha256, 0)
    messages = wire.Deliver(run.id, "w", batch_id, 1, batch), fetch
    return greeting + ready, b"".join(frame(0, wire.encode(each)) for each in messages)


def test_no_message_slips_in_while_a_connection_is_being_looked_at(run, monkeypatch):
    """The same bytes are served for our user, and not for another, however slow the look is."""
    user = os.geteuid()
    monkeypatch.setattr(peers, "peer_user", lambda _: time.sleep(0.3) or user)

    def hears_model(address, number):
        with socket.create_connection(Address.parse(address), timeout=60) as connection:
            handshake, messages = raw_requests(run, number)
            connection.sendall(handshake)
            heard = b""
            while b"private model" not in heard and (data := connection.recv(4096)):
                if b"READY" in (heard := heard + data):
                    connection.sendall(messages)
        return b"private model" in heard

    with serving(run) as address:
        wait_for(lambda: read_collector_report(run).generation == 0)
        assert hears_model(address, 0)
        wait_for(lambda: stored_ids(run))
        user += 1
        assert not hears_model(address, 1)
    assert stored_ids(run) == [game(0).id]


@pytest.mark.parametrize("their_settings", [OPEN, PLAIN], ids=["welcoming", "hanging up"])
def test_a_worker_gives_another_users_listener_nothing_and_takes_nothing(
    run, stranger, their_settings
):
    with (
        serving(run, Config(delivery=their_settings)) as address,
        relay(stranger, address) as theirs,
    ):
        reason = f"{theirs} belongs to another user ({peers.user_name(stranger)})"
        assert reason in refusal(run, theirs)
        with pytest.raises(KifumillError, match="belongs to another user"):
            identify_run(theirs, PLAIN, threading.Event())
    assert (stored_ids(run), read_collector_report(run).workers) == ([], [])


@as_root
def test_a_port_that_another_user_takes_over_is_not_trusted_as_before(run):
    with serving(run, Config(delivery=OPEN)) as address, ExitStack() as stack:
        with relay(0, address) as tunnel:
            spool, uplink = stack.enter_context(worker(run, tunnel))
            deliver(spool, uplink, game(0))
        spool.add(game(1))
        with relay(NOBODY, address, Address.parse(tunnel).port):
            assert not uplink.drain(120)
        with pytest.raises(KifumillError, match="belongs to another user"):
            uplink.check()
    assert stored_ids(run) == [game(0).id]


@as_root
def test_a_worker_waits_for_its_own_trainer_if_another_user_has_the_dead_ones_port(
    run, tmp_path, caplog
):
    other = RunFolder.create(tmp_path / "other")
    with serving(other, Config(delivery=OPEN)) as address, relay(NOBODY, address) as theirs:
        post_notice(run, Address.parse(theirs))  # as a killed trainer leaves it
        with worker(run, run.path) as (spool, uplink):
            spool.add(game(0))
            wait_for(lambda: "another user has its last port" in caplog.text)
            with serving(run):
                deliver(spool, uplink)
    assert (stored_ids(run), read_collector_report(other).refusals) == ([game(0).id], 0)


def test_our_own_tunnel_needs_nothing_and_keys_admit_another_user(run, tmp_path):
    with (
        serving(run) as address,
        relay(os.geteuid(), address) as ours,
        worker(run, ours) as (spool, uplink),
    ):
        deliver(spool, uplink, game(0))
    create_keys(tmp_path / "keys")
    assert (tmp_path / "keys" / "allowed").stat().st_mode & 0o077 == 0
    keyed = DeliverySettings(keys=str(tmp_path / "keys"))
    with (
        serving(run, Config(delivery=keyed)) as address,
        relay(os.geteuid() or NOBODY, address) as theirs,
        worker(run, theirs, keyed) as (spool, uplink),
    ):
        deliver(spool, uplink, game(1))
    assert stored_ids(run) == [game(0).id, game(1).id]


def test_where_owners_do_not_show_a_worker_says_so(run, monkeypatch):
    monkeypatch.setattr(peers, "peer_user", lambda _: None)
    monkeypatch.setattr("generator.delivery.connection._HANG_UPS", 2)
    with serving(run, Config(delivery=OPEN)) as address:
        assert "does not show whose" in refusal(run, address)
