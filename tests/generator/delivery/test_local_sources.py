"""Models from the run folder, and from the cache that a node's workers share."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from generator.delivery.downloads import Downloads
from generator.delivery.local_sources import LocalSources, Turn
from generator.delivery.transfers import RetryTimer
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment
from trainer.collector.downloads import OfferedFiles

MODEL = random.Random(0).randbytes(5 * wire.CHUNK_BYTES)
OFFER = wire.FileOffer.of(MODEL)


@pytest.fixture
def sources(tmp_path):
    with ThreadPoolExecutor(1) as executor:

        def make(node="node", folder=None, silence=3600):
            settings = DeliverySettings(model_cache=str(tmp_path / node), silence_seconds=silence)
            return LocalSources(folder, settings, executor)

        yield make


def chunks_served(run, places):
    """Until every worker has the model."""
    offers = OfferedFiles(run, Assignment(Config().search, Config().selfplay))
    offers.refresh(0)
    waiting, served = [Downloads(RetryTimer(1, random.Random(0)), each) for each in places], 0
    for now in range(100_000):
        for downloads in list(waiting):
            downloads.welcome(wire.Welcome(run.id, offers.assignment, OFFER, 0))
            for fetch in downloads.due(now):
                served += fetch.sha256 == OFFER.sha256
                downloads.receive(offers.chunk(fetch, now), now)
            if model := downloads.take_model():
                assert model == (0, MODEL)
                waiting.remove(downloads)
        if not waiting:
            offers.close()
            return served
        time.sleep(0.001)
    raise AssertionError("a worker never got the model")


@pytest.fixture
def run(tmp_path):
    run = RunFolder.create(tmp_path / "run")
    run.model(0).write_bytes(MODEL)
    return run


def test_a_model_crosses_the_network_once_for_each_node(run, sources):
    assert chunks_served(run, [sources(node) for node in "abab" * 3]) == 2 * 5


def test_a_worker_that_sees_the_run_folder_downloads_no_model_unless_its_file_differs(
    run, tmp_path, sources
):
    assert chunks_served(run, [sources(folder=run.path)]) == 0
    stale = RunFolder.create(tmp_path / "stale")
    stale.model(0).write_bytes(bytes(len(MODEL)))
    assert chunks_served(run, [sources(folder=stale.path)]) == 5


def test_a_damaged_or_unusable_cache_costs_only_a_download(run, tmp_path, sources, caplog):
    first = sources()
    assert first.look(OFFER, 0).result() is Turn.DOWNLOAD
    first.finish(bytes(len(MODEL)))
    assert chunks_served(run, [sources(), sources()]) == 5
    (tmp_path / "file").touch()
    assert chunks_served(run, [sources("file")]) == 5
    assert "set delivery.model_cache" in caplog.text


def test_a_model_in_a_named_cache_is_closed_to_other_users(run, tmp_path, sources):
    assert chunks_served(run, [sources(), sources()]) == 5
    assert (tmp_path / "node" / OFFER.sha256.hex()).stat().st_mode & 0o077 == 0


def test_no_model_is_put_in_a_folder_that_another_user_made_first(
    run, tmp_path, sources, monkeypatch, caplog
):
    (theirs := tmp_path / "node" / OFFER.sha256.hex()).mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: theirs.stat().st_uid + 1)
    assert chunks_served(run, [sources()]) == 5
    assert not any(theirs.iterdir()) and "belongs to another user" in caplog.text


def test_no_one_waits_long_for_a_worker_that_is_suspended_in_mid_download(run, sources):
    suspended = sources()
    assert suspended.look(OFFER, 0).result() is Turn.DOWNLOAD
    assert sources().look(OFFER, 0).result() is Turn.WAIT
    assert chunks_served(run, [sources(silence=0.1)]) == 5
    suspended.finish(None)


def test_the_cache_keeps_a_few_models_and_nothing_else_is_deleted(tmp_path, sources):
    (tmp_path / "node" / "mine").mkdir(parents=True)
    place = sources()
    for number in range(9):
        data = MODEL + bytes([number])
        assert place.look(wire.FileOffer.of(data), number).result() is Turn.DOWNLOAD
        place.finish(data)
    assert place.look(wire.FileOffer.of(data), 8).result() == data
    assert len(list((tmp_path / "node").iterdir())) == 4 + 1
    assert (tmp_path / "node" / "mine").exists()
