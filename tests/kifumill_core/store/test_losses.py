"""Shards that are cut, cleared, deleted or replaced, as `verify` and a bookmark see them."""

import os
import shutil

import pytest

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.store import extent, frames, shards
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import Totals, read_game_batches, read_totals
from kifumill_core.store.verify import Verifier
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.delivery import SAMPLES, flip_byte, game, games, ids, stored_ids
from tests.kifumill_core.store.test_shards import ONE_BATCH_A_SHARD, fill, verify


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def append(run, start, stop, storage=None):
    for each in games(start, stop):
        GameWriter(run, storage).append([each])


def last_batch(run):
    return list(read_game_batches(run))[-1]


def read_on(run, last):
    cursor, warning = resume(run, last.cursor, last.seal)
    return [each.id for batch in read_game_batches(run, cursor) for each in batch.games], warning


def reasons(run, *options):
    status, report = verify(run, *options)
    return status, " ".join(problem["reason"] for problem in report["problems"])


def cut_between_frames(run, found):
    os.truncate(shards.shard_path(run, 0), found[1].end)


def cut_inside_a_frame(run, found):
    os.truncate(shards.shard_path(run, 0), found[2].end - 9)


def clear(run, _):
    for path in run.shards.glob("*.kms"):
        path.unlink()


def clear_with_the_ledgers(run, _):
    shutil.rmtree(run.shards)
    run.shards.mkdir()


def delete_the_newest(run, _):
    for number in (2, 3, 4):
        shards.shard_path(run, number).unlink()


@pytest.mark.slow
@pytest.mark.parametrize("new_games", [0, 1, 8])
@pytest.mark.parametrize(
    ("harm", "storage", "gone"),
    [
        (cut_between_frames, None, 3),
        (cut_inside_a_frame, None, 3),
        (clear, None, 5),
        (clear, ONE_BATCH_A_SHARD, 5),
        (clear_with_the_ledgers, ONE_BATCH_A_SHARD, 5),
        (delete_the_newest, ONE_BATCH_A_SHARD, 3),
    ],
)
def test_a_loss_is_reported_until_written_off_and_no_later_game_is_skipped(
    run, harm, storage, gone, new_games
):
    found, last = fill(run, 5, storage), last_batch(run)
    harm(run, found)
    append(run, 5, 5 + new_games, storage)
    read, warning = read_on(run, last)
    assert read == ids(games(5, 5 + new_games))
    assert f"{gone} games are gone" in warning
    status, said = reasons(run, "--repair")
    assert (status, said.count("are gone")) == (1, 1)
    assert f"{gone} stored games are gone" in said
    assert verify(run, "--write-off")[0] == 0
    append(run, 20, 21, storage)
    assert reasons(run) == (0, "")
    assert read_totals(run).games == len(stored_ids(run)) == 6 - gone + new_games


def test_a_writer_that_was_at_work_steps_over_the_cut_and_the_shard_can_be_restored(run):
    writer, path = GameWriter(run), shards.shard_path(run, 0)
    found, whole = fill(run, 5), path.read_bytes()
    writer.append([])  # so that it has read the shard
    cut_between_frames(run, found)
    writer.append([game(5)])
    path.write_bytes(whole)
    assert (stored_ids(run), reasons(run)) == (ids(games(0, 6)), (0, ""))


def test_a_cut_in_the_last_frame_leaves_no_cursor_ahead_and_is_remarked_on(run):
    fill(run, 3)
    last = last_batch(run)
    os.truncate(last.path, last.frame.end - 9)
    append(run, 3, 6)
    assert read_on(run, last)[0] == ids(games(3, 6))
    verifier = Verifier(run)
    assert list(verifier.problems()) == []
    assert "lost the end of a stored batch" in verifier.remarks[0]


@pytest.mark.parametrize("number", [0, 1])
def test_a_shard_that_retention_did_not_delete_is_missed(run, number):
    fill(run, 4, ONE_BATCH_A_SHARD)
    shards.shard_path(run, number).unlink()
    assert reasons(run)[0] == 1
    assert verify(run, "--write-off")[0] == 0
    assert reasons(run) == (0, "")


@pytest.mark.parametrize("new_games", [1, 3, 8])
def test_a_bookmark_starts_over_in_a_log_that_has_used_its_place_again(run, new_games):
    fill(run, 3)
    last = last_batch(run)
    clear(run, None)
    shutil.rmtree(run.extent)
    append(run, 3, 3 + new_games)
    read, warning = read_on(run, last)
    assert (read, "read again" in warning) == (ids(games(3, 3 + new_games)), True)


def test_a_bookmark_counts_the_games_that_retention_took_from_it(run):
    storage = StorageSettings(shard_mb=1e-6, keep_gb=2000 / 2**30)
    append(run, 0, 2, storage)
    last = last_batch(run)
    while last.path.exists():
        append(run, stored := read_totals(run).games, stored + 1, storage)
    assert read_on(run, last) == (stored_ids(run), "")
    append(run, 20, 26, storage)
    read, warning = read_on(run, last)
    assert warning.startswith(f"{read_totals(run).games - 2 - len(read)} games were deleted")


@pytest.mark.parametrize("within", [5, 150])
def test_a_bookmark_holds_when_its_own_batch_is_damaged_or_set_aside(run, within):
    fill(run, 2)
    last = last_batch(run)
    append(run, 2, 3)
    flip_byte(last.path, last.frame.start + within)
    assert read_on(run, last) == ([game(2).id], "")
    verify(run, "--repair")
    assert read_on(run, last) == ([game(2).id], "")


@pytest.mark.parametrize("fsyncs_that_fail", [1, 2])
def test_a_reader_that_saw_a_write_which_then_failed_skips_nothing(
    run, monkeypatch, fsyncs_that_fail
):
    writer, seen, fsync = GameWriter(run), [], os.fsync
    writer.append([game(0)])

    def fail(descriptor):
        if len(seen) < fsyncs_that_fail:
            seen.append(last_batch(run))
            raise OSError("no room")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no room"):
        writer.append(games(1, 4))
    append(run, 4, 7)
    assert ids(seen[0].games) == ids(games(1, 4))
    assert read_on(run, seen[0]) == (ids(games(4, 7)), "")
    assert (stored_ids(run), reasons(run)) == (ids([game(0), *games(4, 7)]), (0, ""))


def test_a_copy_that_took_the_shards_before_a_collectors_last_write_is_sound(run, tmp_path):
    log = ShardLog(run, StorageSettings())
    log.is_live = True
    found = fill(run, 5)
    with log.transaction():
        pass
    copy = RunFolder.open(shutil.copytree(run.path, tmp_path / "copy"))
    for each in (run, copy):
        cut_between_frames(each, found)
    assert (verify(run)[0], verify(copy)[0]) == (1, 0)


def test_the_totals_take_a_few_headers_however_long_the_shard(run, monkeypatch):
    fill(run, 20)
    parsed, parse = [], frames._parse_header
    monkeypatch.setattr(frames, "_parse_header", lambda head: parsed.append(1) or parse(head))
    assert (read_totals(run), len(parsed)) == (Totals(20, 200), 1)


def test_the_sample_of_format_1_opens_whole_and_a_newer_is_refused(run):
    folder = shutil.copytree(SAMPLES / "extent-1", run.extent)
    assert extent.read_end(run) == extent.End(1, 3, 900, 400, 7, 1, 0)
    assert extent.read_losses(run) == [extent.Loss((1, 500), (2, 800), 4, False, True)]
    for name, read in (("end.json", extent.read_end), ("losses.json", extent.read_losses)):
        (folder / name).write_text((folder / name).read_text().replace('mat":1', 'mat":2'))
        with pytest.raises(KifumillError, match="upgrade"):
            read(run)
