"""A pool of USI engines as the teacher."""

import json
import logging
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from generator.matches.engines import find_engine
from generator.matches.usi_client import ScoreNotes
from kifumill.cli import app
from kifumill.data.relabel import job, pieces
from kifumill_core.formats.teacher.positions import PSV
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.relabel.examples import MATED, SFENS, hcpe3_games, read_hcpe3, saved
from tests.kifumill.data.relabel.teacher_engine import model, score_of
from tests.kifumill.data.relabel.test_leaves import CAPTURE_MATES, names, ours

BEFORE = ours("psv", SFENS[:70])
WANTED = [score_of(sfen) for sfen in SFENS[:70]]


@pytest.fixture(autouse=True)
def in_process(tmp_path, monkeypatch):
    """Undoes what a command sets up for its whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(job, "compile_ahead", lambda _: None)
    saved(tmp_path, "a.psv", BEFORE)


def relabel(engine, *options, file="a.psv"):
    """The exit status and the summary."""
    words = ["relabel", file, "--out", "out", "--model", engine, "--json", *options]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def made():
    return np.fromfile("out/a.psv", PSV)


def asked():
    """For each `go`: the process, its GPU and the limit."""
    return [line.split(maxsplit=2) for line in Path("asked").read_text().splitlines()]


@pytest.mark.parametrize(
    ("lines", "score"),
    [
        (["score cp 5 pv 7g7f", "score cp -31 nodes 9", "string score cp 8"], -31),
        (["score cp 5", "score cp 90 lowerbound", "score mate -4 upperbound"], 5),
        (["multipv 1 score cp 5", "multipv 2 score cp -70"], 5),
        (["score cp 31111"], 29999),
        (["score mate 5"], 31995),
        (["score mate -12 pv 7g7f"], -31988),
        (["score mate +"], 32000),
        (["score mate -"], -32000),
        (["score mate 9999"], 31754),
        (["score mate 0"], None),
        (["score cp 5 upperbound", "score cp", "score mate"], None),
    ],
)
def test_the_positions_score_is_the_best_lines_latest_exact_one(lines, score):
    notes = ScoreNotes()
    for line in lines:
        notes.read(f"info {line}")
    assert notes.position_score == score


@pytest.mark.slow
def test_a_pool_copies_the_scores_exactly_and_another_limit_starts_afresh():
    options = "--set", "worker.opponent_processes=2", "--score-scale", "361", "--gpus", "3"
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    assert relabel(model(), *options)[0] == 0
    wanted = BEFORE.copy()
    wanted["score"] = WANTED
    assert made().tobytes() == wanted.tobytes()
    assert len(asked()) == 70 and len({process for process, *_ in asked()}) == 2
    assert asked()[0][1:] == ["7", "nodes 1000"]
    assert relabel(model(), *options)[1]["skipped"] == 1
    assert relabel(model(), *options, "--go", "depth 2")[1]["finished"] == 1
    assert asked()[-1][2] == "depth 2"


def test_the_engines_scale_is_not_taken_for_that_of_the_old_scores():
    relabel(model(), "--score-scale", "300", "--blend", "0.5")
    wanted = 0.5 * np.array(WANTED) + 0.5 * BEFORE["score"] * 300 / 600
    assert made()["score"].tolist() == np.rint(wanted).tolist()


def test_games_leaves_and_mates(tmp_path):
    data, sfens = hcpe3_games(2, 5)
    relabel(model(), file=saved(tmp_path, "g.hcpe3", data).name)
    assert [ply[3] for ply in read_hcpe3(Path("out/g.hcpe3"))] == list(map(score_of, sfens))
    saved(tmp_path, "a.psv", ours("psv", [MATED, *SFENS[:9]]))
    relabel(model())
    assert made()["score"][0] == -32000
    saved(tmp_path, "a.psv", ours("psv", [CAPTURE_MATES, *SFENS[:9]]))
    assert relabel(model(), "--leaves", "replace")[1]["leaves"]
    assert made()["score"].tolist() == [31999, *(score_of(f"{n} 1") for n in names(made()[1:]))]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "hang", "silent", "twice"])
def test_a_passing_fault_costs_no_label(fault):
    status, _ = relabel(model(fault, 50), "--set", "worker.opponent_move_seconds=1")
    assert (status, made()["score"].tolist()) == (0, WANTED)


@pytest.mark.parametrize("fault", [pytest.param("crash", marks=pytest.mark.slow), "bound"])
def test_a_position_that_gets_no_score_stays_and_is_named(fault, caplog):
    engine = model(fault, SFENS[40].split()[0])
    for _ in range(2):
        status, summary = relabel(engine)
        assert (status, summary["unscored"]) == (1, 1)
    assert made()["score"].tolist() == [*WANTED[:40], BEFORE["score"][40], *WANTED[41:]]
    assert "a.psv, record 41: the engine gave no score" in caplog.text


def test_an_engine_that_is_out_of_order_stops_the_job_which_later_goes_on(monkeypatch):
    monkeypatch.setattr(pieces, "SAVE_SECONDS", 0)
    Path("broken").touch()
    with pytest.raises(KifumillError, match="gave no exact score at `go nodes 1000`, even in"):
        relabel(model("breaks", 40))
    assert not Path("out/a.psv").exists()
    Path("broken").unlink()
    assert relabel(model("breaks", 40))[1]["new_positions"] == 70 - 32
    assert made()["score"].tolist() == WANTED


@pytest.mark.slow
def test_devices_and_parts_share_the_engines_work(small_pieces):
    assert relabel(model(), "--part", "1/2")[1]["waiting"] == 1
    with pytest.raises(KifumillError, match="other options"):
        relabel(model(), "--part", "0/2", "--go", "depth 1")
    relabel(model(), "--part", "0/2", "--gpus", "-1,-1")
    assert made()["score"].tolist() == WANTED


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([model(), "--simulations", "8"], "is for a network"),
        ([model(), "--expand", "0.1"], "needs a policy"),
        ([model(), "--format", "hcpe3"], "needs a policy"),
        ([model(), "--model", "m.onnx"], "give one --model"),
        ([model(), "--go", "infinite"], "ends in no move"),
        (["m.onnx", "--go", "nodes 1"], "--go is for"),
        (["usi:./nothing"], "there is no program"),
        (["usi:"], "no whole command"),
    ],
)
def test_a_mistake_is_refused_before_any_work(words, complaint):
    with pytest.raises(KifumillError, match=complaint):
        relabel(*words)
    assert not Path("out").exists()


def test_fairy_stockfish_counts_the_plies_of_a_mate(tmp_path):
    try:
        program = find_engine("fairy-1000").command[0]
    except KifumillError:
        pytest.skip("Fairy-Stockfish is not installed")
    mate_in_3 = "9/4k4/9/4P4/9/9/9/9/4K4 b 3G2r2bg4s4n4l17p 1"
    saved(tmp_path, "a.psv", ours("psv", [CAPTURE_MATES, mate_in_3, *SFENS[:5]]))
    assert relabel(f"usi:{program}", "--go", "depth 4")[0] == 0
    assert made()["score"][:2].tolist() == [31999, 31997]
