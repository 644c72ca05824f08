import json
import shlex
import sys
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kifumill
from generator.matches.engines import LADDER
from kifumill.arena.sides import find_side
from kifumill.cli import app, engine
from kifumill.data.exports.job import export_games
from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.formats.scores import to_scores
from kifumill_core.formats.text.transcript import player_names
from kifumill_core.network.initial import random_model
from kifumill_core.records.engine_side import engine_side
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import publish_model
from kifumill_core.system.errors import KifumillError
from tests.games import assert_legal
from tests.kifumill.data.examples import read_hcpe3
from tests.usi_engine import opponent

# It does what its argument says at its first `go` ever, and resigns from then on.
FAULTY_ENGINE = """
import pathlib, sys, time
fault, marker = sys.argv[1], pathlib.Path("faulted")
for line in sys.stdin:
    if line.startswith("go") and (fault == "always" or not marker.exists()):
        marker.touch()
        if fault in ("crash", "always"):
            sys.exit(1)
        time.sleep(600) if fault == "hang" else print("bestmove", fault, flush=True)
    else:
        answers = {"usi": "usiok", "isready": "readyok", "go": "bestmove resign"}
        print(answers.get(line.split()[0], ""), end="\\r\\n", flush=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine, "exit_on_signals", lambda status: None)
    monkeypatch.setattr(engine, "stop_on_signals", threading.Event)
    monkeypatch.setattr("kifumill_core.system.logs.start_logging", lambda: None)
    (tmp_path / "engine.py").write_text(FAULTY_ENGINE)


def faulty(fault):
    return "usi:" + shlex.join([sys.executable, "engine.py", fault])


def invoke(*arguments):
    return CliRunner().invoke(app, ["arena", "--seed", "1", *arguments], catch_exceptions=False)


def arena(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


@pytest.mark.slow
def test_a_runs_latest_model_plays_and_the_games_are_saved():
    run = RunFolder.create("run")
    for seed in range(2):
        publish_model(run, random_model(NetworkSettings(blocks=1, channels=8), seed), "random")
    result = arena("run", "random", "--games", "5", "--simulations", "4")
    assert result["a"].endswith("000001.onnx")
    assert result["games"] == result["distinct_games"] == 5
    assert result["score"] == (result["wins"] + result["draws"] / 2) / 5
    games = list(kifumill.read_games(result["saved"]))
    assert sum(game.worker.startswith("A ") for game in games) == 3
    assert {tuple(sorted(name[0] for name in player_names(game))) for game in games} == {("A", "B")}
    assert sum(map(len, games)) == result["plies"]
    for game in games:
        assert_legal(game)
    with pytest.raises(KifumillError, match="is a training run"):
        invoke("random", "random", "--save", "run")


def test_matches_that_start_in_one_second_keep_their_games_apart(monkeypatch):
    monkeypatch.setattr(engine.time, "strftime", lambda *_: "now")
    options = "random", "random", "--games", "1", "--set", "selfplay.max_plies=6"
    saved = [arena(*options)["saved"] for _ in range(2)]
    assert [len(list(kifumill.read_games(folder))) for folder in saved] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("engine_is_a", [False, True])
def test_games_against_an_engine_export_with_targets_scores_and_sides(engine_is_a):
    Path("m.onnx").write_bytes(random_model(NetworkSettings(blocks=1, channels=8), 0))
    sides = (opponent(), "m.onnx") if engine_is_a else ("m.onnx", opponent())
    limits = "--games", "2", "--simulations", "4", "--set", "selfplay.max_plies=20"
    saved = arena(*sides, *limits)["saved"]
    report = export_games(RunFolder.open(saved), Path("games.hcpe3"))
    assert (report.games, report.positions, report.remarks) == (2, 16, {})
    with Path("games.hcpe3").open("rb") as file:
        games = [found.game() for found in read_hcpe3(file)]
    assert {engine_side(game).colour for game in games} == {"black", "white"}
    for game in games:
        theirs = range(4 + (engine_side(game).colour == "white"), 20, 2)
        assert to_scores(game.search_values[theirs]).tolist() == [100 + ply for ply in theirs]
        for ply in range(4, 20):
            assert bool(game.policy(ply)) == (ply not in theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "limit", "discarded", "fouls"),
    [("crash", "60", 1, 0), ("hang", "3", 1, 0), ("win", "60", 0, 1), ("5e5d", "60", 0, 1)],
)
def test_a_crash_or_hang_is_discarded_and_a_foul_loses(fault, limit, discarded, fouls):
    result = arena("random", faulty(fault), "--games", "4", "--move-seconds", limit)
    assert (result["discarded"], result["fouls"], result["score"]) == (discarded, fouls, 1)
    assert result["games"] == len(list(kifumill.read_games(result["saved"]))) == 4 - discarded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "does not exist"),
        (["usi:./missing"], "cannot start"),
        (["usi:"], "no whole command"),
        (["usi:true"], "speaks USI"),
        ([faulty("always")], "every game was discarded"),
        ([faulty("win"), "--option-b", "Hash=1"], "has no option 'Hash'"),
        (["random", "--go-b", "nodes 5"], "is no engine"),
        (["random", "--set-a", "selfplay.max_plies=9"], "both sides"),
        (["random", "--sprt", "5", "0"], "lower Elo first"),
        (["random", "--sprt", "0", "nan"], "no range"),
        (["random", "--sprt", "0", "5", "--beta", "5"], "error rates"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(KifumillError, match=message):
        invoke("--games", "12", "random", *arguments)


def test_the_text_says_that_a_sweep_is_a_bound():
    won = invoke("random", faulty("resign"), "--games", "20").stdout
    assert "\nElo: +166 or more (95%). A won every game, so there is no upper bound\n" in won
    lost = invoke(faulty("resign"), "random", "--games", "20").stdout
    assert "\nElo: -166 or less (95%). A lost every game" in lost


@pytest.mark.slow
def test_an_sprt_ends_the_match_at_its_verdict():
    result = invoke("random", faulty("resign"), "--sprt", "-50", "50", "--json")
    summary = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (summary["sprt"]["accepted"], summary["sprt"]["pairs"]) == ("elo1", [0, 0, 0, 0, 11])
    assert summary["games"] == 22
    assert len(list(kifumill.read_games(summary["saved"]))) == 22 + summary["sprt"]["unscored"]
    text = invoke(faulty("resign"), "random", "--sprt", "0", "100").stdout
    assert "SPRT: accepts +0 Elo and rejects +100 after 9 pairs" in text
    assert "Stopped" not in text


def test_an_sprt_that_runs_out_of_games_says_so():
    result = invoke("random", faulty("resign"), "--sprt", "0", "5", "--games", "5")
    assert result.exit_code == 0
    assert "has not decided between +0 and +5 Elo after 2 pairs" in result.stdout


@pytest.mark.parametrize("more", [["c.onnx"], ["."], ["gps-1"], ["usi:./x"], ["random", "random"]])
def test_a_third_player_is_sent_to_the_tournament(more):
    with pytest.raises(KifumillError, match="use `kifumill tournament`"):
        invoke("random", "random", *more)


def test_help_names_the_whole_ladder():
    assert all(name in engine.SIDES for name in LADDER)


@pytest.mark.slow
@pytest.mark.parametrize("rung", ["fairy-300", "gps-1"])
def test_the_ladder_beats_a_random_mover(rung):
    try:
        find_side(rung, Config())
    except KifumillError as error:
        pytest.skip(str(error))
    result = arena(rung, "random", "--games", "2")
    assert (result["wins"], result["discarded"]) == (2, 0)
