"""Peers of different releases: a made-up newer one, and the first."""

from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
import pytest

from generator.selfplay.provenance import carry_on, settings_text
from kifumill.monitor.alarms import older_workers
from kifumill.monitor.status import RunStatus, WorkerStatus
from kifumill_core.config import Config
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.config.growth import adopt_settings
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.section import doc
from kifumill_core.records.game_batch import decode_game_batch, encode_game_batch, read_header
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.store.reader import read_games
from kifumill_core.system.logs import warn_once
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment, decode_assignment, encode_assignment
from tests.delivery import SAMPLES, assert_same_games, game
from trainer.collector.downloads import OfferedFiles
from trainer.collector.protocol import CollectorProtocol

DEFAULTS = Assignment(Config().search, Config().selfplay)
BATCH_ID = wire.GameBatchId(b"s" * 16, 1)


class NewerSearch(SearchSettings, frozen=True, kw_only=True):
    contempt: Annotated[float, doc("Made up.", before=0.0)] = 0.5


@pytest.fixture
def run(tmp_path):
    warn_once.cache_clear()
    return RunFolder.create(tmp_path)


@pytest.fixture
def protocol(run):
    return CollectorProtocol(run, StorageSettings(), OfferedFiles(run, DEFAULTS))


def with_field(message, checked=True):
    fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    return wire.encode({**fields, "priority": [1, {"a": 2}]}, checked)


def grown_games():
    owners = {"owner": np.arange(len(game(0)), dtype=np.float32), "komi": np.array([-3], "i2")}
    return [replace(game(0), extra_columns=owners), game(1)]


def test_a_newer_column_is_stored_read_and_copied_with_one_warning(run, protocol, caplog):
    batch = encode_game_batch(grown_games())
    protocol.receive(b"", wire.encode(wire.Deliver(run.id, "w", BATCH_ID, 1, batch)), 0)
    assert protocol.settle(check_game, 0) == [(b"", wire.Ack(BATCH_ID, 2))]
    assert_same_games(stored := list(read_games(run)), grown_games())
    assert encode_game_batch(stored) == batch
    assert caplog.text.count("a column owner that this kifumill keeps") == 1


def test_only_a_batch_with_extra_columns_has_format_2():
    assert read_header(encode_game_batch([game(0)])).format == 1
    sample = (SAMPLES / "batch-2.kmb").read_bytes()
    assert read_header(sample).format == 2
    assert_same_games(decode_game_batch(sample), grown_games())


def test_a_saved_game_says_that_it_goes_on_without_a_newer_column(caplog):
    assert carry_on(grown_games()[0], DEFAULTS.search, DEFAULTS.selfplay).game.extra_columns == {}
    assert "goes on without its columns ['owner', 'komi']" in caplog.text


def test_a_newer_field_is_named_once_and_its_message_still_counts(run, protocol, caplog):
    hello = wire.Hello(run.id, "w", None, {"batch_fill": 0.5, "watts": 700})
    delivery = wire.Deliver(run.id, "w", BATCH_ID, 1, encode_game_batch([game(0)]))
    for _ in range(2):
        welcome = protocol.receive(b"", with_field(hello, checked=False), 0)
        protocol.receive(b"", with_field(delivery), 0)
        ((_, ack),) = protocol.settle(check_game, 0)
    assert ack == wire.Ack(BATCH_ID, 1) and len(list(read_games(run))) == 1
    assert protocol.report(0).workers[0].report == WorkerReport(batch_fill=0.5)
    assert [wire.decode_reply(with_field(each)) for each in (welcome, ack)] == [welcome, ack]
    for name in ("Hello.priority", "report.watts", "Deliver.priority", "Ack.priority"):
        assert caplog.text.count(f"ignoring {name}, which a newer kifumill sends") == 1


def test_an_unchecked_ack_with_a_damaged_name_does_not_pass_for_a_success():
    frame = wire.encode(wire.Ack(BATCH_ID, 1, "illegal")).replace(b"rejection", b"rejectioo")
    with pytest.raises(wire.WireError, match="unknown field rejectioo"):
        wire.decode_reply(frame)


def test_a_newer_setting_reaches_an_older_worker_only_once_it_is_used():
    unused = Assignment(NewerSearch(contempt=0.0), SelfPlaySettings())
    assert encode_assignment(unused) == encode_assignment(DEFAULTS)
    assert settings_text(unused.search, unused.selfplay, 0) == settings_text(
        DEFAULTS.search, DEFAULTS.selfplay, 0
    )
    used = Assignment(NewerSearch(simulations=7, algorithm="beam"), SelfPlaySettings())
    taken = decode_assignment(encode_assignment(used))
    assert taken.search == SearchSettings(simulations=7)
    assert taken.ignored == ("search.algorithm", "search.contempt")


def test_an_older_trainer_means_a_settings_earlier_value_and_not_its_default():
    assert adopt_settings(NewerSearch, {"simulations": 7}) == (
        NewerSearch(simulations=7, dfpn_nodes=0, q_span_floor=0.0, contempt=0.0),
        [],
    )


def test_status_names_the_workers_that_ignore_a_setting():
    worker = WorkerStatus("node1", 0, WorkerReport(ignored_settings="search.contempt"))
    status = RunStatus(games=0, positions=0, generation=0, workers=[worker])
    assert "without search.contempt on node1: upgrade" in older_workers(status).message


def assignment_for(protocol, hello):
    offer = protocol.receive(b"", wire.encode(hello), 0).assignment
    return protocol.receive(b"", wire.encode(wire.Fetch(offer.sha256, 0)), 0).data


def test_a_later_worker_gets_the_new_defaults(run, protocol):
    hello = wire.Hello.of(run.id, "w", None, WorkerReport())
    assert decode_assignment(assignment_for(protocol, hello)) == DEFAULTS


def test_by_default_the_first_release_is_told_only_what_it_knows(run, protocol):
    """It refuses anything else. A new setting needs a `before` value, in its `doc`."""
    first = (SAMPLES / "assignment-1.bin").read_bytes()
    offered = assignment_for(protocol, wire.Hello(run.id, "w"))
    theirs, ours = (msgspec.msgpack.decode(each[6:]) for each in (first, offered))
    assert ours.keys() <= theirs.keys()
    for section in ("search", "selfplay"):
        assert ours[section].keys() == theirs[section].keys()
    taken = decode_assignment(first)
    assert (taken.search.simulations, len(taken.openings), taken.ignored) == (32, 1, ())
