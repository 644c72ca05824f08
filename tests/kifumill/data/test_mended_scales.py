"""Importing a file again to mend its score scale."""

import gzip
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from kifumill import batches, read_games
from kifumill.data.imports import member
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import Totals, read_totals
from kifumill_core.store.sources import SourceLog
from kifumill_core.system.files import try_lock
from tests.kifumill.data.examples import chances, mark_as_relabelled, scored_file, stored_values
from trainer.learner.feeds.archive import ArchiveFeed
from trainer.learner.feeds.feed import FeedState, Share

SCORES = [100, -600, 1500, -35]
SAMPLES = Path(__file__).parents[2] / "data" / "formats"
MENDED = "Mended the score scale of 1 file"


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["psv", "pack", "hcpe", "hcpe3", "csa"])
def test_a_second_import_mends_the_scale_and_adds_nothing(kifumill, extension):
    path = scored_file(Path(f"x.{extension}"), SCORES)
    kifumill(f"import {path} --dir new --score-scale 900")
    totals, ids = read_totals(RunFolder.open("new")), [game.id for game in read_games("new")]
    for scale in (465, 900, 290):
        status, said = kifumill(f"import {path} --dir new --score-scale {scale}")
        assert (status, MENDED in said) == (0, True)
        assert stored_values("new") == chances(SCORES, scale)
    for option in ("", "--score-scale 290"):
        assert "Passed over 1 file" in kifumill(f"import {path} --dir new {option}")[1]
    assert next(batches("new", shuffle=0)).search_value.tolist() == chances(SCORES, 290)
    assert read_totals(RunFolder.open("new")) == totals
    assert [game.id for game in read_games("new")] == ids
    assert kifumill("verify new")[0] == 0


def test_the_learner_gets_each_position_once_with_the_mended_value(kifumill):
    scored_file(Path("x.psv"), SCORES)
    for scale in (756.09, 600):
        kifumill(f"import x.psv --dir new --score-scale {scale}")
    settings = LearnerSettings(held_out=0, value_horizon=0)
    feed = ArchiveFeed(RunFolder.open("new"), settings, FeedState(), Share())
    with feed.reading(threading.Event()):
        drawn = feed.draw(200, np.random.default_rng(0)).search_values
    assert (len(feed.training), np.unique(drawn).tolist()) == (4, chances(sorted(SCORES), 600))


def test_a_mended_file_is_exported_as_it_came(kifumill):
    scored_file(Path("x.psv"), [14000, -31996, 5000, -29999, 32000, 0])
    for scale in (756.09, 290):
        kifumill(f"import x.psv --dir new --score-scale {scale}")
    kifumill("export new y.psv --score-scale 290")
    assert Path("y.psv").read_bytes() == Path("x.psv").read_bytes()


def test_a_file_that_grows_has_one_scale(kifumill):
    for seed, (option, scale) in enumerate([("465", 465), ("", 465), ("290", 290), ("", 290)]):
        scored_file(Path("x.psv"), SCORES, seed)
        Path("x.psv.gz").write_bytes(gzip.compress(Path("x.psv").read_bytes()))
        kifumill(f"import x.psv.gz --dir new {option and '--score-scale'} {option}")
        assert stored_values("new") == chances(SCORES * (seed + 1), scale)


def test_a_killed_import_that_goes_on_at_another_scale_has_one(kifumill, monkeypatch):
    monkeypatch.setattr("kifumill_core.formats.teacher.records.MAX_GAMES", 3)
    monkeypatch.setattr(member, "_COMMIT_PARTS", 1)
    scored_file(Path("x.psv"), SCORES * 2)
    add_parts = SourceLog.add_parts

    def killed_after_one(*arguments, **options):
        add_parts(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(SourceLog, "add_parts", killed_after_one)
    assert kifumill("import x.psv --dir new")[0] == 130
    monkeypatch.setattr(SourceLog, "add_parts", add_parts)
    kifumill("import x.psv --dir new --score-scale 465")
    assert stored_values("new") == chances(SCORES * 2, 465)


def test_a_repaired_copy_mends_the_games_of_the_damaged_one(kifumill):
    first = scored_file(Path("x.hcpe3"), SCORES).read_bytes()
    Path("damaged.hcpe3").write_bytes(first + bytes(400))
    assert kifumill("import damaged.hcpe3 --dir new")[0] == 2
    scored_file(Path("x.hcpe3"), SCORES, 1)
    kifumill("import x.hcpe3 --dir new --score-scale 600")
    assert stored_values("new") == chances(SCORES * 2, 600)


def test_a_mark_mends_a_default_but_not_the_users_scale(kifumill):
    scored_file(Path("x.hcpe"), SCORES)
    kifumill("import x.hcpe --dir default")
    kifumill("import x.hcpe --dir given --score-scale 465")
    mark_as_relabelled(Path("x.hcpe"), 600)
    for run, scale in {"default": 600, "given": 465}.items():
        kifumill(f"import x.hcpe --dir {run}")
        assert stored_values(run) == chances(SCORES, scale)


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["import-1", "import-2"])
@pytest.mark.parametrize("name", ["cut.psv", "a.hcpe3", "a.csa"])
def test_a_file_that_an_earlier_release_imported_is_mended(kifumill, sample, name):
    """All their scores are -831, and were read at 756.09."""
    shutil.copytree(SAMPLES / sample, "old")
    shutil.copy(SAMPLES / "imported-files" / name, name)
    before = stored_values("old")
    assert ("Kept the earlier scale" in kifumill(f"import {name} --dir old")[1]) == ("psv" in name)
    np.testing.assert_equal(stored_values("old"), before)
    assert MENDED in kifumill(f"import {name} --dir old --score-scale 600")[1]
    for game in read_games("old"):
        if game.worker != "a.sfen":
            scale = 600 if game.worker == name else 756.0865
            assert game.search_values.tolist() == chances([-831] * len(game), scale)


def test_a_merge_brings_the_mended_scale_along_and_can_be_mended_itself(kifumill):
    scored_file(Path("x.psv"), SCORES)
    scored_file(Path("y.psv"), SCORES, 1)
    for line in (
        "x.psv y.psv --dir a",
        "x.psv --dir a --score-scale 465",
        "a --dir b",
        "b --dir c",
    ):
        assert kifumill(f"import {line}")[0] == 0
    assert stored_values("c")[:4] == chances(SCORES, 465)
    assert stored_values("c")[4:] == chances(SCORES, 600)
    kifumill("import x.psv y.psv --dir c --score-scale 290")
    assert stored_values("c") == chances(SCORES * 2, 290)
    assert read_totals(RunFolder.open("c")) == Totals(8, 8)


def test_chances_that_a_record_gives_are_never_rescaled(kifumill):
    moves = "PI\n+\n+7776FU,'v=0.700,1,7776FU,1\n-3334FU\n"
    Path("only.csa").write_text(f"{moves}%TORYO\n")
    Path("mixed.csa").write_text(f"{moves}'** 100\n%TORYO\n")
    kifumill("import only.csa mixed.csa --dir new")
    before = stored_values("new")
    assert kifumill("import only.csa --dir new --score-scale 600")[0] == 0
    assert kifumill("import mixed.csa --dir new --score-scale 600")[0] == 2
    np.testing.assert_equal(stored_values("new"), before)
    assert before[0] == pytest.approx(0.7)


def test_no_scale_is_mended_under_a_learner_that_holds_the_old_values(kifumill, caplog):
    kifumill(f"import {scored_file(Path('x.psv'), SCORES)} --dir new")
    with try_lock(Path("new/learner.lock")):
        assert kifumill("import x.psv --dir new")[0] == 0
        assert kifumill("import x.psv --dir new --score-scale 465")[0] == 2
    assert "stop it, and import the file again" in caplog.text
    assert stored_values("new") == chances(SCORES, 600)


def test_the_first_format_of_mended_scales_still_opens(kifumill):
    shutil.copytree(SAMPLES / "import-3", "old")
    shutil.copy(SAMPLES / "scales-1.json", "old/shards/scales.json")
    assert stored_values("old")[:2] == chances([100, -600], 465)
