import json
import shutil
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kifumill
from kifumill.arena import contest
from kifumill.cli import app, tournament
from kifumill.tournament import device, job, roster
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.formats.text.transcript import player_names
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import publish_model
from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from tests.books import db_lines, write_book
from tests.delivery import SAMPLES

# At `go` it exits if its argument is `crash` or the file `crash` is there. Otherwise it resigns.
ENGINE = """#!/bin/sh
while read -r word rest; do
    case $word in
        usi) echo "option name Hash type spin"; echo usiok ;;
        isready) echo readyok ;;
        setoption) echo "$1 $rest" >> heard ;;
        go)
            echo "$1 $rest" >> heard
            if [ "$1" = crash ] || rm crash 2> /dev/null; then exit 1; fi
            echo bestmove resign ;;
    esac
done
"""
RESIGNS = "usi:./engine"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tournament, "exit_on_signals", lambda status: None)
    monkeypatch.setattr(tournament, "interrupt_on_signals", lambda: None)
    monkeypatch.setattr(tournament, "stop_on_signals", threading.Event)
    monkeypatch.setattr("kifumill_core.system.logs.start_logging", lambda: None)
    monkeypatch.setattr("generator.matches.referee._POLL_SECONDS", 0.005)
    Path("engine").write_text(ENGINE)
    Path("engine").chmod(0o755)


@pytest.fixture
def models(monkeypatch):
    """Makes tiny models, which are spared the child process that tries a user's."""
    monkeypatch.setattr(roster, "read_model_to_play", lambda path, _: (path.read_bytes(), None))
    return lambda seed: random_model(NetworkSettings(blocks=1, channels=8), seed)


def invoke(*arguments):
    short = "--set", "selfplay.max_plies=8", "--simulations", "2"
    return CliRunner().invoke(app, ["tournament", *short, *arguments])


def play(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def by_name(summary, key):
    return {player["name"]: player[key] for player in summary["players"]}


def stored(folder):
    return [game.id for game in kifumill.read_games(folder)]


def kill_after(monkeypatch, games, *arguments):
    """Just after a game is on disk, and before anything else knows of it."""
    append, saved = GameWriter.append, []

    def append_and_die(writer, batch):
        append(writer, batch)
        saved.extend(batch)
        if len(saved) == games:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(GameWriter, "append", append_and_die)
        invoke(*arguments)


def test_everyone_meets_everyone_with_both_colours():
    summary = play(RESIGNS, "random", "random", "--games", "4")
    assert by_name(summary, "score") == {"random": 0.75, "random#3": 0.75, "engine": 0}
    first, second, last = summary["players"]
    assert first["elo_low"] < first["elo"] == pytest.approx(0, abs=1e-6)
    assert (last["name"], last["elo_low"], second["lead_high"]) == ("engine", None, None)
    assert last["elo"] < last["elo_high"] < 0
    games = kifumill.read_games(summary["saved"])
    seats = Counter(tuple(name[2:] for name in player_names(game)) for game in games)
    assert list(seats.values()) == [2] * 6


def test_the_text_has_a_cross_table_and_says_that_a_sweep_is_a_bound():
    lines = invoke(RESIGNS, "random", "--games", "20").stdout.splitlines()
    assert lines[:3] == [
        "   points against     1      2",
        "1  random                20/20",
        "2  engine          0/20",
    ]
    assert lines[5].count("+166 or more") == 2  # as `arena` has it
    assert "0 Elo is player 2" in lines


def test_after_a_kill_the_same_command_ends_with_the_same_games(monkeypatch):
    command = "random", "random", RESIGNS, "--games", "4", "--seed", "1"
    kill_after(monkeypatch, 5, *command)
    (begun,) = Path("runs").iterdir()
    resumed, whole = play(*command), play(*command)
    assert str(begun) == resumed["saved"] != whole["saved"]
    assert sorted(stored(begun)) == sorted(set(stored(whole["saved"])))
    assert (resumed["players"], resumed["games"]) == (whole["players"], 12)


def test_a_stop_prints_what_there_is_and_gives_130(monkeypatch):
    stop, settle = threading.Event(), device._settle
    monkeypatch.setattr(tournament, "stop_on_signals", lambda: stop)
    monkeypatch.setattr(device, "_settle", lambda *game: stop.set() or settle(*game))
    result = invoke("random", "random", "random", "--games", "2")
    assert result.exit_code == 130
    assert "Unplayed: 5," in result.stdout
    assert ["3", "random#3", "0", "-", "-", "-"] in map(str.split, result.stdout.splitlines())


def test_only_what_is_new_is_played_when_players_or_games_are_added():
    play("random", RESIGNS, "--games", "2", "--save", "t")
    before = stored("t")
    assert play(f"{RESIGNS} new", RESIGNS, "random", "--save", "t")["games"] == 6
    assert play(RESIGNS, "random", "--games", "4", "--save", "t")["games"] == 4
    assert stored("t")[:2] == before
    assert len(set(stored("t"))) == len(stored("t")) == 8


def test_a_changed_engine_does_not_inherit_games(caplog):
    play("random", RESIGNS, "--games", "2", "--save", "t")
    Path("engine").write_text(ENGINE.replace("resign", "5e5d"))
    assert by_name(play("random", RESIGNS, "--save", "t"), "fouls") == {"random": 0, "engine#2": 2}
    assert "the games of engine do not count for engine#2" in caplog.text


def test_a_game_without_a_move_is_counted_once():
    Path("roots.sfen").write_text(START_SFEN)
    for _ in range(2):
        summary = play("random", RESIGNS, "--games", "2", "--openings", "roots.sfen", "--save", "t")
        assert (summary["games"], len(stored("t"))) == (2, 1)
    assert len(Path("heard").read_text().splitlines()) == 2


def test_a_discarded_game_is_played_by_the_next_command():
    Path("crash").touch()
    first, second = (play("random", RESIGNS, "--games", "4") for _ in range(2))
    assert by_name(first, "discarded") == {"random": 0, "engine": 1}
    assert (first["games"], first["unplayed"], second["games"], second["unplayed"]) == (3, 1, 4, 0)
    assert len(stored(first["saved"])) == 4


@pytest.mark.parametrize(
    ("games", "discarded", "fault"),
    [(10, 10, "engine crash failed in 10 games"), (2, 4, "every game of engine crash against")],
)
def test_a_broken_engine_spoils_only_its_own_matches(games, discarded, fault):
    result = invoke(f"{RESIGNS} crash", "random", "random", "--games", str(games), "--json")
    summary = json.loads(result.stdout)
    assert by_name(summary, "games") == {"random": games, "random#3": games, "engine crash": 0}
    assert (summary["players"][-1]["elo"], summary["discarded"]) == (None, discarded)
    assert isinstance(result.exception, KifumillError)
    assert fault in str(result.exception)


def test_a_value_with_a_number_reaches_that_player_alone():
    options = "--go", "nodes 1", "--go", "2:nodes 2", "--option", "1:Hash=8", "--games", "2"
    summary = play(f"{RESIGNS} a", f"{RESIGNS} b", *options)
    assert set(by_name(summary, "elo")) == {"engine a Hash=8", "engine b nodes 2"}
    heard = set(Path("heard").read_text().splitlines())
    assert heard == {"a nodes 1", "a name Hash value 8", "b nodes 2"}


@pytest.mark.slow
def test_a_run_keeps_its_model_and_a_changed_file_enters_anew(monkeypatch, models):
    opened, open_evaluator = [], contest.open_evaluator
    monkeypatch.setattr(
        contest, "open_evaluator", lambda *given: opened.append(given[0]) or open_evaluator(*given)
    )
    run = RunFolder.create("run")
    publish_model(run, models(0), "random")
    Path("m.onnx").write_bytes(models(1))
    kill_after(monkeypatch, 1, "run", "m.onnx", "--games", "2")
    publish_model(run, models(2), "learner")
    run.model(0).unlink()
    summary = play("run", "m.onnx", "--games", "2")
    assert by_name(summary, "games") == {"run/000000.onnx": 2, "m.onnx": 2}
    Path("m.onnx").write_bytes(models(3))
    own = "--set", "1:search.algorithm=puct"
    summary = play("run", "m.onnx", *own, "--save", summary["saved"])
    assert set(by_name(summary, "games")) == {"run/000000.onnx algorithm=puct", "m.onnx#2"}
    assert opened == [models(seed) for seed in (0, 1, 0, 1, 0, 3)]


@pytest.mark.slow
def test_it_goes_on_after_a_model_file_is_deleted(monkeypatch, models):
    run = RunFolder.create("run")
    for seed in (0, 1):
        publish_model(run, models(seed), "learner")
    Path("m.onnx").write_bytes(models(2))
    command = "run/models/000000.onnx", "random", "m.onnx", "--games", "2", "--save", "t"
    kill_after(monkeypatch, 1, *command)
    run.model(0).unlink()
    Path("m.onnx").unlink()
    assert "m.onnx does not exist" in str(invoke(*command).exception)

    Path("m.onnx").write_bytes(models(2))
    settle = device._settle
    with monkeypatch.context() as patch:
        delete = partial(Path("m.onnx").unlink, missing_ok=True)
        patch.setattr(device, "_settle", lambda *game: delete() or settle(*game))
        result = invoke(*command, "--json")
    assert "m.onnx" in str(result.exception) and "go on with --save t" in str(result.exception)
    games = by_name(json.loads(result.stdout), "games")
    assert games == {"run/000000.onnx": 2, "random": 2, "m.onnx": 0}

    Path("m.onnx").write_bytes(models(2))
    assert play(*command)["games"] == len(stored("t")) == 6


def test_likely_lines_come_by_their_counts_and_more_games_get_new_ones(caplog):
    moves = ["7g7f", "2g2f", "5g5f", "1g1f", "9g9f", "3g3f"]
    counts = [10**6, 10**6, 10**4, 10**4, 100, 100]
    lines = [f"{move} none 0 1 {count}" for move, count in zip(moves, counts, strict=True)]
    write_book(Path("book.db"), db_lines({"startpos": lines}))
    book = "--openings", "book.db", "--set", "selfplay.opening_order=likely", "--seed", "1"
    for games, played in ((3, moves[:2]), (8, moves[:4])):
        play("random", "random", *book, "--games", str(games), "--save", "t")
        firsts = Counter(move_to_usi(int(game.move_codes[0])) for game in kifumill.read_games("t"))
        assert set(firsts) == set(played)
    assert set(firsts.values()) == {2} and "likely lines" not in caplog.text
    write_book(Path("book.db"), db_lines({"startpos": lines[1:]}))
    assert "other openings" in str(invoke("random", "random", *book, "--save", "t").exception)


@pytest.mark.slow
def test_two_devices_share_one_match():
    command = "random", RESIGNS, "--games", "6", "--seed", "1"
    shared, alone = play(*command, "--gpus", "-1,-1"), play(*command)
    assert shared["players"] == alone["players"]
    assert sorted(stored(shared["saved"])) == sorted(stored(alone["saved"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "two players or more"),
        (["missing.onnx"], "does not exist"),
        (["."], "not a run folder"),
        (["usi:./missing"], "no program"),
        (["usi:true"], "speaks USI"),
        ([RESIGNS, "--option", "Threads=1"], "has no option"),
        (["random", "my.toml"], "with --config"),
        (["random", "--go", "nodes 5"], "for usi: engines"),
        (["random", "--go", "2:nodes 5"], "is no engine"),
        (["random", "--go", "3:nodes 5"], "count 1 to 2"),
        (["random", "--set", "2:search.simulations=5"], "is no model"),
        (["m.onnx", "--set", "2:selfplay.max_plies=5"], "all players"),
        (["random", "--save", "engine"], "is a file"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(arguments, message):
    error = invoke("random", *arguments).exception
    assert isinstance(error, KifumillError)
    assert message in str(error)
    assert not list(Path().glob("runs/*"))


def test_a_folder_takes_no_other_rules_and_no_second_process(monkeypatch):
    command = "random", RESIGNS, "--games", "1", "--save", "t"
    play(*command, "--seed", "1")
    state = Path("t/tournament.json").read_bytes()
    Path("roots.sfen").write_text(START_SFEN)
    for other, message in [
        ("--seed=2", "has --seed 1, not 2"),
        ("--simulations=3", "has search.simulations 2, not 3"),
        ("--openings=roots.sfen", "other openings"),
    ]:
        assert message in str(invoke(*command, other).exception)
    monkeypatch.setattr(job, "_LOCK_PATIENCE", 0)
    with try_lock(Path("t", job._LOCK)):
        assert "another process" in str(invoke(*command).exception)
    assert Path("t/tournament.json").read_bytes() == state
    Path("t/tournament.json").unlink()
    assert "has games but no tournament.json" in str(invoke(*command).exception)


def test_a_stored_tournament_opens_and_nothing_is_played_again():
    shutil.copytree(SAMPLES / "tournament-1", "t")
    summary = play("random", "random", "--random-plies", "0", "--save", "t")
    assert (summary["games"], summary["seed"], len(stored("t"))) == (2, 1, 4)
    state = job.read_state(Path("t"))
    assert [len(entrant.identity.digests) for entrant in state.entrants] == [0, 0, 1]
    assert [(result.number, result.score) for result in state.moveless] == [(1, 1), (0, 0)]
