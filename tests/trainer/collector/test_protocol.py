import os
import random
import shutil

import pytest

from generator.delivery.downloads import Downloads
from generator.delivery.transfers import RetryTimer, SendWindow
from kifumill_core.config import Config
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records import game_batch
from kifumill_core.records.game_batch import MAX_GAME_BATCH_BYTES, encode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import read_collector_report
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.store.reader import read_game_batches
from kifumill_core.store.shards import newest_shard, shard_path
from kifumill_core.store.verify import Verifier
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment
from tests.delivery import SAMPLES, flip_byte, full_disk, game, games, ids, illegal_game, stored_ids
from trainer.collector.downloads import OfferedFiles
from trainer.collector.protocol import CollectorProtocol

STREAM = b"s" * 16
ASSIGNMENT = Assignment(Config().search, Config().selfplay)


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def start(run):
    return CollectorProtocol(run, StorageSettings(shard_mb=0.002), OfferedFiles(run, ASSIGNMENT))


def delivery(run, sequence, oldest=1, batch=None):
    batch = encode_game_batch([game(sequence)]) if batch is None else batch
    return wire.encode(wire.Deliver(run.id, "w", wire.GameBatchId(STREAM, sequence), oldest, batch))


def deliver(protocol, *frames, now=0):
    for frame in frames:
        assert protocol.receive(b"peer", frame, now) is None
    return [ack for _, ack in protocol.settle(check_game, now)]


@pytest.mark.parametrize("seed", range(6))
def test_each_batch_is_stored_once_through_loss_disorder_and_kills(run, seed):
    rng = random.Random(seed)
    outbox = [(wire.GameBatchId(STREAM, sequence), 1) for sequence in range(1, 31)]
    window, protocol, late = SendWindow(RetryTimer(1, rng)), start(run), []
    for now in range(2000):
        sent = [delivery(run, each.sequence, oldest) for each, oldest in window.due(outbox, now)]
        late += sent
        arriving = [each for each in sent if rng.random() < 0.8] + rng.sample(late, 1)
        path = shard_path(run, newest_shard(run))
        before = path.stat().st_size if path.exists() else 0
        acks = deliver(protocol, *arriving, now=now)
        if rng.random() < 0.2:  # killed somewhere in the write, so before any ack
            os.truncate(path, rng.randint(before, path.stat().st_size))
            if path != shard_path(run, newest_shard(run)):
                os.truncate(shard_path(run, newest_shard(run)), rng.randrange(60))
            protocol, acks = start(run), []
        for ack in acks:
            if rng.random() < 0.8:
                window.acknowledged(ack.id, now)
                outbox = [each for each in outbox if each[0] != ack.id]
        if not outbox:
            break
    assert not outbox
    assert stored_ids(run) == ids(games(1, 31))
    assert protocol.report(0).missing_batches == 0


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"garbage", "not a batch"),
        (lambda: bytes(MAX_GAME_BATCH_BYTES + 1), "over the limit"),
        (lambda: encode_game_batch([game(0), illegal_game()]), "illegal"),
    ],
)
def test_a_bad_batch_is_rejected_counted_and_set_aside_and_the_stream_goes_on(run, make, reason):
    for protocol in (start(run), start(run)):  # the second time, as if the reject had been lost
        (ack,) = deliver(protocol, delivery(run, 1, batch=make()))
        assert reason in ack.rejection
    assert deliver(protocol, delivery(run, 2)) == [wire.Ack(wire.GameBatchId(STREAM, 2), 1)]
    assert stored_ids(run) == [game(2).id]
    assert protocol.report(0).rejected_batches == 1
    assert [path.read_bytes() for path in run.set_aside.iterdir()] == [make()]


@pytest.mark.parametrize("later", [0, 12])
def test_a_rejected_batch_that_comes_again_whole_is_stored_once(run, later):
    damaged = encode_game_batch([game(2)])[:-1]
    frames = [delivery(run, 1), delivery(run, 2, batch=damaged), delivery(run, 1)]
    protocol = start(run)
    assert [bool(ack.rejection) for ack in deliver(protocol, *frames)] == [False, True, False]
    for sequence in range(3, 3 + later):
        deliver(protocol, delivery(run, sequence))
    for each in (start(run), protocol, start(run)):
        acks = deliver(each, delivery(run, 2), delivery(run, 1), delivery(run, 2))
        assert [ack.rejection for ack in acks] == [""] * 3
    assert sorted(stored_ids(run)) == sorted(ids(games(1, 3 + later)))
    assert start(run).report(0).rejected_batches == 0
    assert deliver(start(run), frames[1])[0].rejection, "these bytes are not the stored ones"


def test_a_batch_rejected_in_a_shard_of_format_1_is_stored_when_it_comes_whole(run):
    shutil.copy(SAMPLES / "shard-1.kms", shard_path(run, 0))
    deliver(
        start(run), *(delivery(run, n, batch=encode_game_batch([game(10 + n)])) for n in (1, 2))
    )
    assert stored_ids(run) == ids([*games(0, 3), game(12)])


def test_a_batch_that_a_repair_set_aside_is_stored_when_it_comes_again(run):
    for sequence in range(1, 13):
        deliver(start(run), delivery(run, sequence))
    second = list(read_game_batches(run))[1]
    flip_byte(second.path, second.frame.start + 5)
    verifier = Verifier(run, repair=True)
    assert len(list(verifier.problems())) == 1
    assert verifier.remarks[0].startswith("1 batches left their spools")
    deliver(start(run), *(delivery(run, sequence) for sequence in range(1, 13)))
    assert sorted(stored_ids(run)) == sorted(ids(games(1, 13)))


def test_a_batch_of_a_newer_format_is_kept_and_can_be_stored_after_an_upgrade(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(game_batch, "GAME_BATCH_FORMAT", 3)
        frame = delivery(run, 1)
    (ack,) = deliver(start(run), frame)
    assert ack.rejection == "the batch has format 3: upgrade kifumill"
    (copy,) = run.path.rglob("rejected-*")
    assert copy.read_bytes() == wire.decode_request(frame).batch
    monkeypatch.setattr(game_batch, "GAME_BATCH_FORMAT", 3)
    monkeypatch.setitem(game_batch._TAILS, 3, game_batch._TAILS[2])
    assert deliver(start(run), frame) == [wire.Ack(wire.GameBatchId(STREAM, 1), 1)]
    assert stored_ids(run) == [game(1).id]


def test_a_full_disk_holds_back_acks_until_there_is_room(run, monkeypatch):
    protocol = start(run)
    deliver(protocol, delivery(run, 1))
    with full_disk(monkeypatch):
        assert deliver(protocol, delivery(run, 2), now=10) == []
        assert "No space left" in protocol.receive(b"peer", wire.encode(wire.Hello()), 10).paused
    assert len(deliver(protocol, delivery(run, 2), now=20)) == 1
    assert stored_ids(run) == ids(games(1, 3))
    assert not protocol.report(20).paused


@pytest.mark.parametrize("by_receipt", [False, True])
def test_a_rollback_is_reported_and_the_lost_batches_may_still_come(
    run, tmp_path, caplog, by_receipt
):
    deliver(start(run), delivery(run, 1))
    backup = RunFolder.open(shutil.copytree(run.path, tmp_path / "backup"))
    deliver(start(run), *(delivery(run, sequence) for sequence in (2, 3, 4)))
    protocol = start(backup)
    if by_receipt:
        protocol.receive(
            b"peer", wire.encode(wire.Hello(run.id, "w", wire.GameBatchId(STREAM, 4))), 0
        )
    deliver(protocol, *([] if by_receipt else [delivery(run, 5, oldest=5)]))
    assert "batches 2 to 4" in caplog.text
    protocol = start(backup)
    assert protocol.report(0).missing_batches == 3
    deliver(protocol, *(delivery(run, sequence) for sequence in (3, 1, 2, 3, 4, 5)))
    assert sorted(stored_ids(backup)) == sorted(ids(games(1, 6)))
    assert protocol.report(0).missing_batches == 0


def test_strangers_are_told_why_and_counted(run):
    protocol, other = start(run), RunFolder(run.path, "another")
    assert protocol.receive(b"peer", delivery(other, 1), 0) == wire.WrongRun(run.id)
    assert "protocol 7" in protocol.receive(b"peer", b"KMW\0\7\0anything", 0).reason
    assert isinstance(protocol.receive(b"peer", b"noise", 0), wire.Malformed)
    assert deliver(protocol) == stored_ids(run) == []
    assert (protocol.report(0).refusals, protocol.report(0).malformed_messages) == (2, 1)


def test_a_download_survives_loss_corruption_and_the_deletion_of_its_model(run):
    rng = random.Random(0)
    model = rng.randbytes(9 * wire.CHUNK_BYTES + 5)
    run.model(3).write_bytes(model)
    offers, downloads = OfferedFiles(run, ASSIGNMENT), Downloads(RetryTimer(1, rng))
    offers.refresh(0)
    run.model(3).unlink()
    corrupted = False
    for now in range(300):
        downloads.welcome(wire.Welcome(run.id, offers.assignment, offers.newest.offer, 3))
        for chunk in [offers.chunk(fetch, now) for fetch in downloads.due(now)]:
            if not corrupted and chunk.offset == 0 and chunk.sha256 != offers.assignment.sha256:
                downloads.receive(wire.Chunk(chunk.sha256, 0, bytes(len(chunk.data))), now)
                corrupted = True
            elif rng.random() < 0.8:
                downloads.receive(chunk, now)
    offers.close()
    assert downloads.take_assignment() == ASSIGNMENT
    assert downloads.take_model() == (3, model)
    assert downloads.take_model() is None


def test_the_sample_report_of_format_1_opens_whole(run):
    shutil.copy(SAMPLES / "collector-report-1.json", run.status / "collector.json")
    report = read_collector_report(run)
    assert (report.games, report.workers[0].report) == (3, WorkerReport(bottleneck="search"))
