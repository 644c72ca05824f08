"""A worker and a trainer that are not the same kifumill part with the reason, and lose nothing."""

from typing import Annotated

import msgspec
import pytest

from generator.delivery.spool import Spool
from generator.delivery.uplink import Uplink
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings, StorageSettings
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.section import doc
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment, decode_assignment
from tests.delivery import SAMPLES, game, ids, serving, spooled_ids, stored_ids, wait_for
from trainer.collector.downloads import OfferedFiles
from trainer.collector.protocol import CollectorProtocol

DEFAULTS = Assignment(Config().search, Config().selfplay)


class NewerSearch(SearchSettings, frozen=True, kw_only=True):
    contempt: Annotated[float, doc("Made up.")] = 0.5


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def test_a_worker_of_protocol_1_gets_no_ack_and_is_told_our_protocol(run):
    protocol = CollectorProtocol(run, StorageSettings(), OfferedFiles(run, DEFAULTS))
    batch_id = wire.GameBatchId(b"s" * 16, 1)
    delivery = wire.Deliver(run.id, "w", batch_id, 1, encode_game_batch([game(0)]))
    for message in (wire.Hello(run.id, "w"), delivery):
        reply = protocol.receive(b"", b"KMW\0\1\0" + msgspec.msgpack.encode(message), 0)
        assert wire.encode(reply).startswith(b"KMW\0\2\0")  # all that such a worker reads
        assert "speaks protocol 1 and this side protocol 2" in reply.reason
    assert protocol.settle(check_game, 0) == stored_ids(run) == []
    assert protocol.report(0).refusals == 2


def test_the_assignment_of_protocol_1_is_refused_by_name():
    with pytest.raises(wire.VersionError, match=r"protocol 1 .* install the same kifumill"):
        decode_assignment((SAMPLES / "assignment-1.bin").read_bytes())


def test_a_field_that_is_not_known_is_never_passed_over():
    ack = msgspec.to_builtins(wire.Ack(wire.GameBatchId(bytes(16), 1), 1), builtin_types=(bytes,))
    with pytest.raises(wire.WireError, match="unknown field `refusal`"):
        wire.decode_reply(wire.encode({**ack, "refusal": "illegal"}))


def test_a_value_that_is_not_known_is_named():
    newer = Assignment(SearchSettings(algorithm="beam"), SelfPlaySettings())
    with pytest.raises(wire.WireError, match=r"'beam' - at `\$.search.algorithm`"):
        decode_assignment(wire.encode(newer))


def test_a_worker_that_does_not_know_a_setting_ends_and_keeps_its_games(run, tmp_path):
    settings = DeliverySettings(model_cache=str(tmp_path / "cache"))
    with (
        serving(run, Config(search=NewerSearch())) as address,
        Spool(tmp_path / "spool", run.id, settings) as spool,
        Uplink(address, spool, settings, "w") as uplink,
    ):
        spool.save_unfinished([game(0)])
        with pytest.raises(KifumillError, match=r"`contempt`.* install the same kifumill"):
            wait_for(uplink.check)
        assert uplink.downloads.take_assignment() is None
        spool.add(game(1))
    with Spool(tmp_path / "spool", run.id, settings) as spool:
        assert ids(spool.load_unfinished()) == [game(0).id]
    assert game(1).id in spooled_ids(spool.folder)
