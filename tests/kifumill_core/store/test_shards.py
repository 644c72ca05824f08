import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kifumill.cli import app
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records import game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store import frames, reader, shards
from kifumill_core.store.ledger import Ledger
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import Totals, read_game_batches, read_totals
from kifumill_core.store.sources import Content, Part, SourceLog, source_id
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.delivery import (
    SAMPLES,
    assert_same_games,
    flip_byte,
    full_disk,
    game,
    games,
    ids,
    illegal_game,
    stored_ids,
)

ONE_BATCH_A_SHARD = StorageSettings(shard_mb=1e-6)


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def fill(run, count, storage=None):
    writer = GameWriter(run, storage)
    for each in games(0, count):
        writer.append([each])
    return [batch.frame for batch in read_game_batches(run)]


def import_file(run, only_game, storage=None):
    batch = game_batch.encode_game_batch([only_game])
    part = Part([1], batch, lambda _: batch)
    SourceLog(run, storage).add_parts(Content("file", 9, "start"), [part], last=True)


def has_file(run):
    (sources := SourceLog(run)).refresh()
    return sources.has_whole(source_id("file"))


def verify(run, *options):
    result = CliRunner().invoke(app, ["verify", str(run.path), "--json", *options])
    return result.exit_code, json.loads(result.stdout)


def test_a_cursor_gives_only_what_is_new(run):
    fill(run, 3, ONE_BATCH_A_SHARD)
    *_, last = read_game_batches(run)
    assert list(read_game_batches(run, last.cursor)) == []
    GameWriter(run, ONE_BATCH_A_SHARD).append(games(3, 5))
    (new,) = read_game_batches(run, last.cursor)
    assert ids(new.games) == ids(games(3, 5))
    assert new.totals == read_totals(run) == Totals(5, 50)


@pytest.mark.parametrize(("positions", "count"), [(0, 0), (10, 1), (11, 2), (999, 5)])
def test_reading_can_start_from_the_last_positions(run, positions, count):
    fill(run, 5, StorageSettings(shard_mb=0.001))
    assert len(list(read_game_batches(run, reader.cursor_before(run, positions)))) == count


def test_a_restart_reads_only_the_newest_shard(run, monkeypatch):
    fill(run, 6, ONE_BATCH_A_SHARD)
    read, scan_shard = [], shards.scan_shard
    monkeypatch.setattr(shards, "list_shards", None)
    monkeypatch.setattr(
        shards, "scan_shard", lambda path, start: read.append(path.name) or scan_shard(path, start)
    )
    GameWriter(run).append([game(6)])
    assert read == ["000005.kms"]
    assert read_totals(run).games == 7


@pytest.mark.parametrize("kept", [1, 5, frames.HEADER_BYTES, 200])
def test_a_torn_tail_is_set_aside_and_the_run_goes_on(run, kept):
    last, path = fill(run, 3)[-1], shards.shard_path(run, 0)
    data = path.read_bytes()[: last.start + kept]
    path.write_bytes(data)
    assert stored_ids(run) == ids(games(0, 2))
    GameWriter(run).append([game(3)])
    assert stored_ids(run) == ids([game(0), game(1), game(3)])
    assert [each.read_bytes() for each in run.set_aside.iterdir()] == [data[-kept:]]
    assert verify(run) == (0, {"games": 3, "positions": 30, "shards": 1, "problems": []})


@pytest.mark.parametrize("within", [0, 20, 150])
def test_damage_is_named_skipped_and_repaired_with_nothing_deleted(run, within, caplog):
    middle, path = fill(run, 3)[1], shards.shard_path(run, 0)
    cursor = next(read_game_batches(run)).cursor
    flip_byte(path, middle.start + within)
    damaged = path.read_bytes()[middle.start : middle.end]
    assert stored_ids(run) == ids([game(0), game(2)])
    assert f"{path}: skipped damage at offset {middle.start}" in caplog.text
    status, report = verify(run)
    assert (status, [each["offset"] for each in report["problems"]]) == (1, [middle.start])
    assert verify(run, "--repair")[0] == 0
    assert [each.read_bytes() for each in run.set_aside.iterdir()] == [damaged]
    assert verify(run) == (0, {"games": 2, "positions": 20, "shards": 1, "problems": []})
    assert [ids(batch.games) for batch in read_game_batches(run, cursor)] == [[game(2).id]]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.integers(0, 5 * 108), st.integers(0, 150), st.binary(max_size=80))
def test_a_scan_invents_no_frame_and_finds_those_far_from_the_damage(at, cut, noise):
    header = frames.FrameHeader(frames.Kind.GAMES, bytes(16), 0, 1, 1, 1, 1)
    batches = [bytes([number]) * 40 for number in range(8)]
    whole = b"".join(frames.encode_frame(header, batch) for batch in batches)
    data = whole[:at] + noise + whole[at + cut :]
    found = frames.scan(io.BytesIO(data), 0, len(data))
    kept = [each.batch for each in found if isinstance(each, frames.Frame)]
    assert kept == [batch for batch in batches if batch in kept]
    assert len(kept) >= len(batches) - 3


def test_verify_replays_every_game(run):
    with pytest.raises(KifumillError, match="illegal"):
        GameWriter(run).append([game(0), illegal_game()])
    import_file(run, illegal_game())
    status, report = verify(run)
    assert status == 1
    assert illegal_game().id in report["problems"][0]["reason"]
    assert verify(run, "--repair")[0] == 0
    assert stored_ids(run) == []


def test_verify_notices_a_shard_that_is_gone(run):
    fill(run, 4, ONE_BATCH_A_SHARD)
    shards.shard_path(run, 1).unlink()
    assert stored_ids(run) == ids([game(0), game(2), game(3)])
    assert "1 games that were stored before" in verify(run)[1]["problems"][0]["reason"]


def test_a_failed_append_stores_nothing_and_can_be_repeated(run, monkeypatch):
    writer = GameWriter(run)
    writer.append([game(0)])
    with full_disk(monkeypatch), pytest.raises(OSError, match="No space"):
        writer.append([game(1)])
    writer.append([game(1)])
    assert stored_ids(run) == ids(games(0, 2))
    assert read_totals(run) == Totals(2, 20)


def test_writers_may_share_a_run(run):
    def write(some):
        writer = GameWriter(run, StorageSettings(shard_mb=0.002))
        for each in some:
            writer.append([each])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [games(0, 10), games(10, 20), games(20, 30)]))
    assert sorted(stored_ids(run)) == sorted(ids(games(0, 30)))
    assert read_totals(run) == Totals(30, 300)


def test_totals_and_marks_outlive_retention(run):
    storage = StorageSettings(shard_mb=1e-6, keep_gb=2000 / 2**30)
    import_file(run, game(99), storage)
    fill(run, 8, storage)
    assert 0 < sum(path.stat().st_size for path in run.shards.glob("*.kms")) <= 2000
    assert stored_ids(run)[-1] == game(7).id
    assert read_totals(run) == Totals(9, 90)
    assert has_file(run)
    assert verify(run)[0] == 0


def test_damaged_ledgers_are_rebuilt_from_the_shards(run):
    import_file(run, game(99))
    fill(run, 3, ONE_BATCH_A_SHARD)
    for number in shards.list_ledgers(run):
        flip_byte(shards.ledger_path(run, number), 20)
    assert has_file(run)
    assert len(verify(run, "--repair")[1]["problems"]) == 2
    assert verify(run)[0] == 0


def test_a_newer_shard_is_not_taken_for_a_torn_one(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frames, "SHARD_FORMAT", 2)
        fill(run, 1)
    with pytest.raises(KifumillError, match="upgrade"):
        GameWriter(run).append([game(1)])
    assert not run.set_aside.exists()


def test_the_samples_of_format_1_open_whole(run):
    shutil.copy(SAMPLES / "shard-1.kms", shards.shard_path(run, 0))
    assert_same_games(list(reader.read_games(run.path)), games(0, 3))
    log, stream = ShardLog(run, StorageSettings()), b"s" * 16
    with log.transaction():
        expected = Ledger(3, 30, {stream: 4, b"i" * 16: 1}, {stream: [(3, 4)]}, {stream: 1})
        assert log.ledger == Ledger.decode((SAMPLES / "ledger-1.kml").read_bytes()) == expected
