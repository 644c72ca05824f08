"""`relabel` replaces, skips and resumes only what it made from the same input."""

import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from generator.evaluators.standin import StandIn
from kifumill.cli import app
from kifumill.cli import relabel as command
from kifumill.data.relabel import job, pieces
from kifumill.data.relabel.outputs import read_mark, read_progress
from kifumill_core.formats.teacher.positions import PSV
from kifumill_core.system import logs
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.relabel.examples import (
    DATA,
    Failing,
    contents,
    half_done_by_the_second_release,
    hcpe3_games,
    records,
    run_all,
    saved,
    twin,
)

RECORDS = records("psv")
ONE_CHANGED = np.concatenate([RECORDS[:150], RECORDS[:1], RECORDS[151:]])


@pytest.fixture
def day1(tmp_path):
    (tmp_path / "day1").mkdir()
    return saved(tmp_path / "day1", "games.psv", RECORDS)


def refused(files, out, complaint, **options):
    before = contents(out)
    with pytest.raises(KifumillError, match=complaint):
        run_all(files, out, **options)
    assert contents(out) == before


@pytest.mark.parametrize("options", [{}, {"clip": 100}, {"part": (1, 2)}])
def test_another_days_file_of_the_same_name_size_and_time_is_refused(day1, tmp_path, options):
    run_all([day1.parent], out := tmp_path / "rel")
    day2 = twin(day1, tmp_path / "day2" / "games.psv", ONE_CHANGED)
    saved(day2.parent, "another.psv", RECORDS[:5])
    refused([day2.parent], out, "was made from .*day1/games.psv, and .*day2", **options)


@pytest.mark.parametrize("size", [300, 200])
def test_another_inputs_unfinished_work_is_neither_cleared_nor_resumed(
    day1, tmp_path, monkeypatch, size
):
    monkeypatch.setattr(pieces, "SAVE_SECONDS", 0)
    saved(day1.parent, day1.name, np.tile(RECORDS, 10))
    with pytest.raises(RuntimeError):
        run_all([day1], out := tmp_path / "rel", Failing(2500))
    day2 = twin(day1, tmp_path / "day2" / "games.psv", np.tile(RECORDS[::-1], 10))
    if size < 300:
        os.truncate(day2, 40 * size)
    refused([day2], out, "half made from another input")
    assert run_all([day1], out, Failing(1000)).finished == 1


def test_a_users_own_file_is_kept_also_if_it_comes_during_the_job(day1, tmp_path):
    (out := tmp_path / "rel").mkdir()
    own = saved(out, "games.hcpe3", b"mine")
    refused([day1], out, "was not made by relabel", as_hcpe3=True)
    own.unlink()

    class Arriving(StandIn):
        def evaluate(self, leaves, rows):
            own.write_bytes(b"mine")
            super().evaluate(leaves, rows)

    with pytest.raises(KifumillError, match="was not made by relabel"):
        run_all([day1], out, Arriving(), as_hcpe3=True)
    assert own.rename(out / "mine.hcpe3").read_bytes() == b"mine"
    assert run_all([day1], out, Failing(0), as_hcpe3=True).finished == 1


def test_an_output_that_the_user_has_changed_is_kept(day1, tmp_path):
    run_all([day1], out := tmp_path / "rel")
    saved(out, "games.psv", ONE_CHANGED)
    refused([day1], out, "has changed since relabel made it")


@pytest.mark.parametrize("as_hcpe3", [False, True])
def test_a_plain_copy_of_both_folders_is_recognised(day1, tmp_path, small_pieces, as_hcpe3, caplog):
    run_all([day1], tmp_path / "rel", as_hcpe3=as_hcpe3)
    for name in ("day1", "rel"):
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name, copy_function=shutil.copy)
        shutil.rmtree(tmp_path / name)
    caplog.set_level("INFO")
    for reads in (True, False):
        caplog.clear()
        again = run_all([tmp_path / "copy/day1"], tmp_path / "copy/rel", as_hcpe3=as_hcpe3)
        assert (again.skipped, "to see whether" in caplog.text) == (1, reads)


@pytest.mark.parametrize("part", [(0, 1), (0, 2)])
def test_an_input_rewritten_with_its_size_and_time_is_done_again(
    day1, tmp_path, small_pieces, part
):
    run_all([day1], tmp_path / "rel", part=part)
    twin(day1, day1, ONE_CHANGED)
    assert run_all([day1], tmp_path / "rel").finished == run_all([day1], tmp_path / "new").finished
    assert (tmp_path / "rel/games.psv").read_bytes() == (tmp_path / "new/games.psv").read_bytes()


@pytest.mark.parametrize("rewritten", ["games.psv", "earlier.psv"])
def test_an_input_that_is_rewritten_during_the_job_is_noticed(day1, tmp_path, rewritten):
    saved(day1.parent, "earlier.psv", RECORDS)

    class Rewriting(StandIn):
        def evaluate(self, leaves, rows):
            if list(tmp_path.glob("rel/.relabel/games.psv/*/0.data")):
                twin(day1.with_name(rewritten), day1.with_name(rewritten), ONE_CHANGED)
            super().evaluate(leaves, rows)

    with pytest.raises(KifumillError, match=f"{rewritten} changed while"):
        run_all([day1.parent], tmp_path / "rel", Rewriting())


def test_a_failure_on_damage_is_one_again_at_a_rerun(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "relabel", lambda order, *_: job.relabel_with(order, StandIn()))
    monkeypatch.setattr(command, "exit_on_signals", lambda _: None)
    monkeypatch.setattr(logs, "start_logging", lambda: None)

    def invoke(*files):
        words = ["relabel", *files, "--out", tmp_path / "rel", "--model", "m.onnx"]
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    damaged, games = RECORDS.copy(), hcpe3_games(4, plies=1)[0]
    damaged["sfen"][200:220], games[124:126] = 255, b"\xff\xff"
    sound = saved(tmp_path, "sound.psv", np.tile(RECORDS, 10))
    for bad in (saved(tmp_path, "a.hcpe3", games), saved(tmp_path, "a.psv", damaged)):
        for result in (invoke(bad), invoke(bad), invoke(bad, sound)):
            assert result.exit_code == 1 and f"Too much is damaged in {bad}:" in result.stdout
    assert invoke(saved(tmp_path, "a.psv", RECORDS)).exit_code == 0


def test_a_folder_of_the_second_release_is_not_taken_for_another_inputs(tmp_path, small_pieces):
    for source in half_done_by_the_second_release(tmp_path):
        other = twin(source, tmp_path / "day2" / source.name, np.fromfile(source, PSV)[::-1])
        refused([other], tmp_path / "out", "made from another input")


def test_the_stored_samples_with_origins_still_read():
    mark = read_mark(DATA / "formats" / "relabel-mark-1-origin.json")
    assert (mark.origin.path.name, [piece.source.size for piece in mark.pieces]) == ("a.psv", [400])
    progress = read_progress(DATA / "formats" / "relabel-progress-1-origin.json")
    assert progress.origin.stamp.size == 3200 and progress.source_checksum
