import errno
import os
import shutil
from pathlib import Path

import pytest

from generator.delivery.spool import Spool
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport.wire import GameBatchId
from tests.delivery import SAMPLES, flip_byte, full_disk, game, games, ids, spooled_ids, wait_for

RUN = "a" * 32
SETTINGS = DeliverySettings()


def acknowledge_all(spool):
    for batch_id, _ in spool.outbox.first(99):
        spool.outbox.settle(batch_id, rejected=False)


def unfinished_after_a_kill(spool, copy):
    """What the next worker plays on, once it has delivered all and been restarted too."""
    shutil.copytree(spool.folder, copy)
    with Spool(copy, RUN, SETTINGS) as heir:
        finished = spooled_ids(copy)
        acknowledge_all(heir)
    with Spool(copy, RUN, SETTINGS) as heir:
        return ids(heir.load_unfinished()), finished


@pytest.fixture
def spool(tmp_path):
    with Spool(tmp_path / "spool", RUN, SETTINGS) as spool:
        yield spool


@pytest.fixture
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def test_a_spool_is_its_users_alone_unless_it_lies_in_the_run(tmp_path, usual_umask):
    run = RunFolder.create(tmp_path / "run")
    for root, mode in ((tmp_path / "state", 0o700), (run.spools, 0o755)):
        with Spool.claim(root, RUN, SETTINGS) as spool:
            assert spool.folder.stat().st_mode & 0o777 == mode


def test_a_spool_that_we_may_not_write_to_is_left_to_its_user(tmp_path, monkeypatch):
    with Spool.claim(tmp_path, RUN, SETTINGS) as theirs:
        theirs.add(game(0))
    monkeypatch.setattr(os, "access", lambda path, _: path != theirs.folder)
    with Spool.claim(tmp_path, RUN, SETTINGS) as ours:
        ours.adopt_orphans()
    assert (spooled_ids(theirs.folder), spooled_ids(ours.folder)) == ([game(0).id], [])


def test_batches_in_a_folder_that_cannot_be_read_have_not_vanished(tmp_path, monkeypatch):
    with Spool(tmp_path, RUN, SETTINGS) as spool:
        spool.add(game(0))

    def denying(real):
        def call(path):
            if Path(path).parent.name == "outbox":
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path)

        return call

    with Spool(tmp_path, RUN, SETTINGS) as spool:
        with monkeypatch.context() as patch:
            for name in ("listdir", "scandir"):
                patch.setattr(os, name, denying(getattr(os, name)))
            spool.take_stock_soon()
            assert not spool.flush() and "Permission denied" in spool.blocked
        assert spool.flush() and (len(spool.outbox), spool.outbox.all_receipts()) == (1, [])


def test_games_wait_while_there_is_no_memory_to_write_them(spool, monkeypatch):
    def fail(_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("generator.delivery.spool.encode_game_batch", fail)
        spool.add(game(0))
        assert not spool.flush() and "no memory" in spool.blocked
    assert spool.flush() and spooled_ids(spool.folder) == [game(0).id]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_saved_games_that_cannot_be_loaded_are_not_taken_for_damaged(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    with Spool(tmp_path, RUN, SETTINGS) as spool:
        spool.save_unfinished([game(0)])
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr("generator.delivery.saved_games.decode_game_batch", fail)
        Spool(tmp_path, RUN, SETTINGS)
    with Spool(tmp_path, RUN, SETTINGS) as spool:
        assert ids(spool.load_unfinished()) == [game(0).id] and not any(tmp_path.glob("damaged*"))


@pytest.mark.slow
def test_a_game_reaches_the_disk_unasked(spool):
    spool.add(game(0))
    assert wait_for(lambda: spooled_ids(spool.folder)) == [game(0).id]


def test_a_finished_game_is_not_played_on_even_after_its_batch_has_gone(spool, tmp_path):
    spool.save_unfinished(games(0, 2))
    spool.add(game(0))
    spool.flush()
    acknowledge_all(spool)
    assert unfinished_after_a_kill(spool, tmp_path / "copy") == ([game(1).id], [])


@pytest.mark.parametrize("fsyncs", range(6))
def test_whenever_spooling_stops_a_game_is_either_finished_or_unfinished(
    spool, tmp_path, monkeypatch, fsyncs
):
    spool.save_unfinished([game(0)])
    with spool._writing:  # keeps the spool's own thread from finishing the job
        with full_disk(monkeypatch, after=fsyncs):
            spool.add(game(0))
            spool.flush()
        unfinished, finished = unfinished_after_a_kill(spool, tmp_path / "copy")
    assert unfinished + finished == [game(0).id]
    assert spool.flush()
    assert spooled_ids(spool.folder) == [game(0).id]


def test_a_save_that_races_with_a_finish_leaves_the_game_out(spool, tmp_path):
    spool.add(game(0))
    spool.flush()
    acknowledge_all(spool)
    for attempt in range(3):
        spool.save_unfinished(games(0, 2))
        assert unfinished_after_a_kill(spool, tmp_path / str(attempt))[0] == [game(1).id]


@pytest.mark.slow
def test_a_full_disk_blocks_play_and_loses_nothing(spool, monkeypatch):
    with full_disk(monkeypatch):
        spool.add(game(0))
        assert not spool.flush()
        assert not spool.save_unfinished([game(1)])
        assert "No space left" in spool.blocked
    wait_for(lambda: not spool.blocked)
    assert spooled_ids(spool.folder) == [game(0).id]


def test_the_cap_blocks_play_until_acks_come(tmp_path):
    with Spool(tmp_path, RUN, DeliverySettings(spool_mb=1e-4, keep_delivered=True)) as spool:
        spool.add(game(0))
        spool.flush()
        assert "delivery.spool_mb" in spool.blocked
        acknowledge_all(spool)
        assert spool.empty and not spool.blocked
    assert spooled_ids(tmp_path) == [game(0).id]


def test_a_spool_has_one_worker_and_one_run(tmp_path):
    with Spool(tmp_path, RUN, SETTINGS) as spool:
        spool.add(game(0))
        with pytest.raises(KifumillError, match="another worker"):
            Spool(tmp_path, RUN, SETTINGS)
    with pytest.raises(KifumillError, match="another run"):
        Spool(tmp_path, "b" * 32, SETTINGS)
    assert spooled_ids(tmp_path) == [game(0).id]


def test_a_claim_takes_an_orphan_first_and_never_another_runs(tmp_path):
    for name, run_id, saved in [
        ("000", "other", [game(0)]),
        ("001", RUN, []),
        ("002", RUN, [game(1)]),
    ]:
        with Spool(tmp_path / f"spool-{name}", run_id, SETTINGS) as spool:
            spool.save_unfinished(saved)
    claimed = [Spool.claim(tmp_path, RUN, SETTINGS) for _ in range(3)]
    assert [spool.folder.name for spool in claimed] == ["spool-002", "spool-001", "spool-003"]
    for spool in claimed:
        spool.close()


def test_batches_of_surplus_orphans_are_adopted_but_not_a_living_workers(tmp_path):
    with Spool.claim(tmp_path, RUN, SETTINGS) as survivor:
        with Spool.claim(tmp_path, RUN, SETTINGS) as other:
            other.add(game(0))
            other.flush()
            survivor.adopt_orphans()
            assert survivor.empty
        survivor.adopt_orphans()
        assert len(survivor.outbox) == 1
    assert spooled_ids(survivor.folder) == spooled_ids(tmp_path) == [game(0).id]


def test_a_look_for_orphans_passes_few_spools_and_a_lap_finds_all(tmp_path, monkeypatch):
    for number in range(1, 41):
        with Spool(tmp_path / f"spool-{number:03d}", RUN, SETTINGS) as other:
            if number % 10 == 0:
                other.add(game(number))
    looked, adopt = [], Spool._adopt
    monkeypatch.setattr(Spool, "_adopt", lambda *both: looked.append(both) or adopt(*both))
    with Spool.claim(tmp_path, RUN, SETTINGS) as survivor:
        survivor.adopt_orphans()
        assert 8 <= len(looked) <= 11
        for _ in range(4):
            survivor.adopt_orphans()
        assert len(survivor.outbox) == 4


def test_the_sample_receipts_of_format_1_open_whole_and_newer_are_refused(tmp_path):
    path = shutil.copy(SAMPLES / "receipts-1.json", tmp_path / "receipts.json")
    with Spool(tmp_path, RUN, SETTINGS) as spool:
        assert spool.outbox.all_receipts() == [GameBatchId(b"s" * 16, 7)]
    path.write_text('{"format": 2}')
    with pytest.raises(KifumillError, match="upgrade"):
        Spool(tmp_path, RUN, SETTINGS)


def test_damaged_unfinished_games_are_kept_aside(spool, caplog):
    spool.save_unfinished([game(0)])
    flip_byte(spool.folder / "unfinished.kmb", 60)
    assert spool.load_unfinished() == []
    assert "damage at offset 0" in caplog.text
    assert len(list(spool.folder.glob("damaged-*"))) == 1


def test_the_sample_of_format_1_opens_whole(tmp_path):
    shutil.copytree(SAMPLES / "spool-1", tmp_path / "spool")
    with Spool(tmp_path / "spool", RUN, SETTINGS) as spool:
        assert ids(spool.load_unfinished()) == [game(2).id]
        assert (len(spool.outbox), spool.outbox.receipts.last.sequence) == (1, 1)
    assert spooled_ids(tmp_path) == [game(1).id]
