"""Each format's score scale, and large scores and mates on their way through a run."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kifumill import batches, read_games
from kifumill.launch import learner
from kifumill.launch.job import Job
from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.formats.scores import to_scores
from kifumill_core.formats.teacher.positions import HCPE, PSV
from kifumill_core.shogi.notation import START_SFEN
from tests.kifumill.data.examples import (
    chances,
    mark_as_relabelled,
    run_with,
    scored_file,
    scripted_game,
    stored_values,
)
from trainer.learner.feeds.feed import FeedState, Share
from trainer.learner.feeds.files import FileFeed

SCORES = [100, -600, 1500, -35]
LARGE = [14000, -14000, 29999, -29999, 7001, 28000]
SCALES = {"psv": 600, "bin": 600, "pack": 600, "hcpe": 756.0865, "hcpe3": 756.0865, "csa": 756.0865}


def scores_in(name):
    return np.fromfile(name, HCPE if name.endswith("hcpe") else PSV)["score"].tolist()


def batch_values(path, **options):
    return next(batches(path, shuffle=0, **options)).search_value.tolist()


@pytest.mark.parametrize(("extension", "scale"), SCALES.items())
def test_a_file_is_read_at_its_formats_scale(kifumill, extension, scale):
    path = scored_file(Path(f"x.{extension}"), SCORES)
    assert kifumill(f"import {path} --dir new")[0] == 0
    assert stored_values("new") == chances(SCORES, scale)
    if extension not in ("pack", "csa"):
        assert batch_values(path) == chances(SCORES, scale)
        assert batch_values(path, score_scale=465) == chances(SCORES, 465)


@pytest.mark.parametrize(
    ("name", "marked", "given", "scale"),
    [("x.psv", None, None, 600), ("x.hcpe", 600, None, 600), ("x.hcpe", 600, 465, 465)],
)
def test_train_reads_a_file_at_its_own_scale(kifumill, monkeypatch, name, marked, given, scale):
    scored_file(Path(name), SCORES)
    if marked:
        mark_as_relabelled(Path(name), marked)
    drawn = []

    def draw(*_, data, **__):
        feed = FileFeed(data, LearnerSettings(held_out=0), FeedState(), Share(), 0)
        with feed.reading(threading.Event()):
            drawn.extend(feed.draw(4, np.random.default_rng(0)).search_values.tolist())

    monkeypatch.setattr(learner, "run_learner", draw)
    monkeypatch.setattr(learner, "compile_ahead", lambda *_, **__: None)
    monkeypatch.setattr(learner, "stop_on_signals", threading.Event)
    learner.learn_here(Job("learner", Config(), "run", steps=1, data=[name], score_scale=given))
    assert sorted(drawn) == chances(sorted(SCORES), scale)


def test_an_export_does_not_come_under_a_mark_of_another_scale(kifumill):
    before = scored_file(Path("x.hcpe"), SCORES).read_bytes()
    mark_as_relabelled(Path("x.hcpe"), 600)
    assert (kifumill("export run x.hcpe")[0], Path("x.hcpe").read_bytes()) == (2, before)


def test_an_export_has_its_formats_scale(kifumill):
    run_with(Path("one"), [scripted_game(START_SFEN, "7g7f", "resign", "black")])  # at 0.25
    for name, score in {"x.psv": -659, "x.bin": -659, "x.hcpe": -831}.items():
        kifumill(f"export one {name}")
        assert scores_in(name) == [score]


def test_one_import_reads_each_file_at_its_own_scale_or_its_marks(kifumill, tmp_path):
    (folder := tmp_path / "rel").mkdir()
    for seed, name in enumerate(["a.hcpe", "b.psv", "c.hcpe", "d.psv"]):
        scored_file(folder / name, SCORES, seed)
    mark_as_relabelled(folder / "c.hcpe", 600)
    mark_as_relabelled(folder / "d.psv", 756.0864962951762)
    kifumill("import rel --dir new")
    for values in (stored_values("new"), batch_values(sorted(folder.glob("?.*")))):
        for index, scale in enumerate([756.0865, 600, 600, 756.0865]):
            assert values[4 * index :][:4] == chances(SCORES, scale)


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["psv", "pack", "hcpe", "hcpe3"])
def test_a_large_score_comes_back_as_it_was(kifumill, extension):
    kifumill(f"import {scored_file(Path(f'x.{extension}'), LARGE)} --dir new")
    assert all(0 < value < 1 for value in stored_values("new"))
    kifumill(
        "export new y.hcpe3 --score-scale 600" if extension[0] == "p" else "export new y.hcpe3"
    )
    kifumill("import y.hcpe3 --dir again")
    kifumill("export again z.hcpe")
    assert scores_in("z.hcpe") == LARGE
    assert kifumill("verify new")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 290, 10_000])
@pytest.mark.parametrize("source", ["psv", "csa"])
def test_no_scale_or_format_makes_a_mate_of_another_score(kifumill, source, scale):
    kifumill(f"import {scored_file(Path(f'x.{source}'), LARGE)} --dir new --score-scale {scale}")
    for extension in ("psv", "hcpe", "hcpe3", "csa", "kif"):
        kifumill(f"export new y.{extension} --score-scale 10000")
        kifumill(f"import y.{extension} --dir {extension}")
        values = stored_values(extension)
        assert [value > 0.5 for value in values] == [score > 0 for score in LARGE]
        assert all(0 < value < 1 for value in values)


def test_a_mate_keeps_its_distance_in_psv_and_is_30000_in_hcpe(kifumill):
    kifumill(f"import {scored_file(Path('x.psv'), [31995, -31996, 30000, -32768])} --dir new")
    assert stored_values("new") == [1, 0, 1, 0]
    for name in ("y.psv", "y.hcpe"):
        kifumill(f"export new {name}")
    assert scores_in("y.psv") == [31995, -31996, 32000, -32000]
    assert scores_in("y.hcpe") == [30000, -30000, 30000, -30000]


@pytest.mark.parametrize(
    ("ending", "scores"),
    [("mate", [-659, -31996, 31997, -31998, 31999]), ("resign", [-659, *[-32000, 32000] * 2])],
)
def test_a_played_mate_is_written_to_psv_as_32000_less_its_plies(kifumill, ending, scores):
    moves = "5i5h 5a4a 5h5i 4a5a G*5b" if ending == "mate" else "5i5h 5a4a 5h5i 4a5a 5i4i"
    game = scripted_game("4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 1", moves, ending, "black")
    run_with(Path("one"), [replace(game, search_values=np.float32([0.25, 0, 1, 0, 1]))])
    kifumill("export one x.psv")
    assert scores_in("x.psv") == scores


def test_a_mate_that_an_earlier_release_stored_is_still_one():
    stored = np.float32(
        [1 / (1 + np.exp(30000 / scale)) for scale in (756.0864962951762, 600, 465)]
    )
    assert to_scores(stored, 600).tolist() == [-30000] * 3


def test_the_stored_sample_of_exact_scores_still_opens(kifumill):
    sample = Path(__file__).parents[2] / "data" / "formats" / "import-3"
    games = list(read_games(sample))
    assert [game.exact_scores.tolist() for game in games[2:]] == [
        pytest.approx([14000 / 600]),
        [-31996],
    ]
