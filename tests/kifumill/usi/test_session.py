import io
import json
import shlex
import subprocess
import sys

import cshogi
import pytest
from cshogi import CSA
from typer.testing import CliRunner

from kifumill.arena.sides import find_side
from kifumill.cli import app
from kifumill.usi.session import LONGEST_COMMAND, read_commands
from kifumill_core.config import Config
from kifumill_core.system.errors import KifumillError
from tests.cases import CASES

MATE_IN_3 = "sfen 9/4k4/9/4P4/9/9/9/9/4K4 b 2G2r2b2g4s4n4l17p 1"
MATED = "sfen 4k4/4G4/4P4/9/9/9/9/9/4K4 w - 1"
DECLARABLE = "sfen RBGGSS+N+N+L/RBK6/9/9/9/9/9/9/7k1 b 2P 1"
LONG_MATE = "sfen 8k/9/6G2/9/6R2/9/9/9/K8 b - 1"
HARD = "sfen +R6nl/4ggks1/7p1/p1pp1p3/3n2p1p/PPP1PP3/3P5/1SGK3+n1/LN1R4L b 2BSL3Pgs2p 81"
REPEATED = "startpos moves" + " 5i5h 5a5b 5h5i 5b5a" * 3


def assert_playable(position, heard):
    line = heard[-2].partition(" pv ")[2].split()
    assert heard[-1] == f"bestmove {line[0]}"
    board = cshogi.Board()
    board.set_position(position)
    for move in line:
        assert move in map(cshogi.move_to_usi, board.legal_moves)
        board.push_usi(move)
    return board


@pytest.mark.slow
@pytest.mark.parametrize("go", ["nodes 1", "nodes 300", "byoyomi 200", "btime 0 wtime 0"])
@pytest.mark.parametrize(
    "position", ["startpos", "startpos moves 7g7f 3c3d 8h2b+ 3a2b B*5e", REPEATED + " 7g7f"]
)
def test_the_best_move_heads_a_legal_variation(ask, position, go):
    heard = ask(f"position {position}", f"go {go}")
    assert " score cp " in heard[-2]
    assert_playable(position, heard)


@pytest.mark.parametrize("go", ["btime 0 wtime 0 byoyomi 200", "nodes 30"])
@pytest.mark.parametrize(
    ("position", "moves"),
    [("startpos", "9g9f"), ("startpos moves 7g7f", "1a1b 9a9b 1a1b"), (MATE_IN_3, "5i4i G*1i")],
)
def test_searchmoves_leaves_no_other_choice(ask, position, moves, go):
    heard = ask(f"position {position}", f"go {go} searchmoves {moves}")
    assert heard[-1].split()[1] in moves.split()
    assert_playable(position, heard)


def test_a_limit_that_is_ignored_is_named(ask):
    heard = ask("position startpos", "go depth 3 nodes 4 searchmoves 9g9e 9g9f")
    assert "go ignores" in heard[0] and "depth 3" in heard[0]
    assert "not legal" in heard[1] and "9g9e" in heard[1]
    assert heard[-1].split()[1] == "9g9f"


def test_a_gui_may_send_back_the_first_word_of_each_default(ask):
    options = [line.split() for line in ask("usi", until="usiok") if line.startswith("option")]
    lines = [f"setoption name {words[2]} value {words[6]}" for words in options]
    assert ask(*lines, "setoption name Model value", "isready", until="readyok") == ["readyok"]


def test_a_node_count_is_kept(ask):
    assert " nodes 300 " in ask("position startpos", "go nodes 300")[-2]


def test_a_mate_is_shown_to_its_end(ask):
    heard = ask(f"position {MATE_IN_3}", "go nodes 10")
    assert " score mate 3 " in heard[-2]
    assert assert_playable(MATE_IN_3, heard).is_game_over()
    assert len(ask("go mate 1000", until="checkmate")[-1].split()) == 4
    assert ask("position startpos", "go mate 1000", until="checkmate") == ["checkmate nomate"]


def test_a_long_mate_is_shown_and_played(ask):
    (answer,) = ask(f"position {LONG_MATE}", "go mate infinite", until="checkmate")
    line = answer.split()[1:]
    board = cshogi.Board()
    board.set_position(f"{LONG_MATE} moves {' '.join(line)}")
    assert len(line) >= 7 and board.is_game_over()
    for go in ("nodes 2", "byoyomi 5000"):
        heard = ask(f"go {go}")
        assert " score mate " in heard[-2]
        assert assert_playable(LONG_MATE, heard).is_game_over()


def test_a_mate_search_ends_by_its_clock_by_stop_or_when_its_table_is_full(ask):
    timeout = ["checkmate timeout"]
    assert ask(f"position {HARD}", "go mate 20", until="checkmate") == timeout
    assert ask("go mate infinite", "isready", until="readyok") == ["readyok"]
    assert ask("stop", until="checkmate") == timeout
    heard = ask("setoption name USI_Hash value 1", "go mate infinite", until="checkmate")
    assert "raise USI_Hash" in heard[0] and heard[1:] == timeout


def figure(line, name):
    words = line.split()
    return int(words[words.index(name) + 1])


def test_the_tree_fills_its_hash_and_is_kept_for_the_move_that_it_ponders_on(ask):
    options = ["setoption name USI_Hash value 1", "setoption name USI_Ponder value true"]
    full, info, answer = ask(*options, "position startpos", "go byoyomi 100000")[-3:]
    assert "the tree is full" in full and figure(info, "hashfull") == 1000
    _, move, word, reply = answer.split()
    assert [word, move, reply] == ["ponder", *info.partition(" pv ")[2].split()[:2]]
    assert figure(ask(f"position startpos moves {move} {reply}", "go btime 0")[-2], "nodes") > 1
    heard = ask("setoption name USI_Ponder value false", "position startpos", "go btime 0")
    assert figure(heard[-2], "nodes") == 1 and len(heard[-1].split()) == 2
    ask("setoption name USI_Hash value 1024", "isready", until="readyok")


@pytest.mark.parametrize("go", ["nodes 64", "byoyomi 250"])
def test_multipv_gives_that_many_lines_best_first(ask, go):
    *lines, answer = ask("setoption name MultiPV value 3", "position startpos", f"go {go}")[-4:]
    ask("setoption name MultiPV value 1", "isready", until="readyok")
    assert [figure(line, "multipv") for line in lines] == [1, 2, 3]
    moves = [line.partition(" pv ")[2].split()[0] for line in lines]
    assert len(set(moves)) == 3 and answer == f"bestmove {moves[0]}"
    for line, move in zip(lines, moves, strict=True):
        assert_playable("startpos", [line, f"bestmove {move}"])


@pytest.mark.slow
def test_a_move_that_is_settled_leaves_time_on_the_clock(ask):
    heard = ask("position startpos", "go btime 0 binc 3150 searchmoves 7g7f")
    assert figure(heard[-2], "time") < 2700


@pytest.mark.slow
def test_bench_usi_counts_the_leaves_of_both():
    sizes = ["--set", "worker.batch_size=16", "--set", "worker.games=48"]
    result = CliRunner().invoke(app, ["bench", "usi", "--json", "--seconds", "0.1", *sizes])
    figures = json.loads(result.stdout)
    for name in ("evals_per_second", "selfplay_evals_per_second"):
        assert 0 < figures[name] < 1.2 * figures["device_evals_per_second"]


@pytest.mark.slow
@pytest.mark.parametrize(("go", "end"), [("infinite", "stop"), ("ponder byoyomi 10", "ponderhit")])
def test_an_open_ended_search_answers_only_when_told(ask, go, end):
    heard = ask(f"position {MATE_IN_3}", f"go {go}", until="info depth")
    assert ask("isready", until="readyok") == ["readyok"]
    assert_playable(MATE_IN_3, heard + ask(end))
    heard = ask("position startpos", f"go {go}", until="info depth")
    assert_playable("startpos", heard + ask(end))


def test_an_early_ponder_keeps_to_the_clock_that_ponderhit_gives(ask):
    heard = ask(*(CASES / "early_ponder.txt").read_text().splitlines())
    ask("setoption name USI_Ponder value false", "isready", until="readyok")
    assert figure(heard[-2], "time") < 700  # a bare `go` takes 1,000, and a busy machine is late


def test_move_number_0_is_played_from(ask):
    sfen = (CASES / "move_number_0.sfen").read_text().strip()
    assert_playable(f"sfen {sfen}", ask(f"position sfen {sfen}", "go nodes 2"))


@pytest.mark.parametrize(("position", "answer"), [(MATED, "resign"), (DECLARABLE, "win")])
def test_a_game_that_is_over(ask, position, answer):
    assert ask(f"position {position}", "go nodes 5") == [f"bestmove {answer}"]


def test_it_resigns_below_the_chance_that_it_is_given(ask):
    option = "setoption name ResignPermille value"
    assert ask(f"{option} 1000", "position startpos", "go nodes 8")[-1] == "bestmove resign"
    assert ask(f"{option} 0", "go nodes 8")[-1] != "bestmove resign"


@pytest.mark.parametrize("position", ["", "sfen 9/9 b", "startpos moves 7g7e", "startpos moves é"])
def test_a_bad_position_is_named_and_not_played(ask, position):
    complaint, answer = ask(f"position {position}", "go nodes 5")
    assert complaint.startswith("info string bad position")
    assert answer == "bestmove resign"


def test_other_input_does_no_harm(ask):
    lines = ["", "xyzzy", "stop", "ponderhit", "setoption", "setoption name TimeMargin value x"]
    heard = ask(*lines, "setoption name USI_Hash value 9", "isready", until="readyok")
    assert [line.split()[0] for line in heard] == ["info", "info", "info", "readyok"]


def test_usiok_waits_for_no_heavy_library(model):
    command = [sys.executable, "-X", "importtime", "-m", "kifumill", "usi", "--model", model]
    result = subprocess.run(command, input="usi\r\n", capture_output=True, text=True, check=True)
    assert result.stdout.endswith("usiok\n")
    assert "numba" not in result.stderr
    assert "onnx" not in result.stderr


@pytest.mark.slow
def test_cshogis_runner_plays_whole_games_against_fairy_stockfish(model, tmp_path):
    try:
        (fairy,) = find_side("fairy-300", Config()).engine.command
    except KifumillError as error:
        pytest.skip(str(error))
    ours = tmp_path / "kifumill.sh"
    command = shlex.join([sys.executable, "-m", "kifumill", "usi", "--model", str(model)])
    ours.write_text(f"#!/bin/sh\nexec {command}\n")
    ours.chmod(0o755)
    runner = [sys.executable, "-m", "cshogi.cli", ours, fairy, "--games", "2", "--csa", tmp_path]
    runner += ["--byoyomi", "5000", "1", "--options1", "NodesLimit:16", "--draw", "200"]
    subprocess.run(runner, check=True, capture_output=True)
    games = [game for path in tmp_path.glob("*.csa") for game in CSA.Parser.parse_file(str(path))]
    assert len(games) == 2
    for game in games:
        assert game.endgame in ("%TORYO", "%SENNICHITE", "%JISHOGI", "%KACHI")
        assert len(game.moves) > 4


@pytest.mark.parametrize("path", ["a\0b.onnx", "x" * 5000], ids=["nul", "long"])
def test_a_model_option_that_is_no_path_leaves_the_model_as_it_was(ask, model, path):
    heard = ask(f"setoption name Model value {path}", "isready", until="readyok")
    assert heard[0].startswith(f"info string Model stays {model}: give a path with no NUL")


def test_a_nul_is_not_echoed(ask):
    assert ask("setoption name a\0b value 1", until="info") == ["info string unknown option a?b"]


def test_a_command_has_a_longest_length():
    with pytest.raises(KifumillError, match="over the limit"):
        list(read_commands(io.BytesIO(bytes(LONGEST_COMMAND + 1))))


def test_an_engine_in_a_home_folder_that_does_not_exist_is_refused():
    with pytest.raises(KifumillError, match="home folder"):
        find_side("usi:~nouser/engine", Config())
