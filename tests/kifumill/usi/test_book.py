"""The engine's book, and its name."""

import pytest

from kifumill.usi.options import CHECKS, SPINS, engine_name
from kifumill.usi.session import Session
from kifumill_core.config import Config
from kifumill_core.system.errors import KifumillError
from tests.books import db_lines, write_book

BOOK = {
    "startpos": [
        "1g1f 9c9e 20 9 1",
        "9g9f 1c1d 40 3 0",
        "5i5h none -200 20 5",
        "7g7e none 999",
    ],
    "startpos moves 1g1f": ["9c9d none -60 1 1", "1c1d none -20 1 1"],
    "startpos moves 9g9f": ["1a1b none none none 1", "9a9b none none none 0"],
}


@pytest.fixture
def path(tmp_path):
    return write_book(tmp_path / "a book.db", db_lines(BOOK))


@pytest.fixture
def play(ask, path):
    def play(position="startpos", go="nodes 2", **options):
        defaults = {name: spin.default for name, spin in SPINS.items()} | CHECKS
        settings = (defaults | {"BookFile": path} | options).items()
        commands = [f"setoption name {name} value {value}" for name, value in settings]
        return ask(*commands, f"position {position}", f"go {go}")

    return play


def is_from_book(heard):
    return "info string book move" in heard


def choices(play, position="startpos", **options):
    return {play(position, **options)[-1].split()[1] for _ in range(20)}


def test_the_best_legal_move_is_played_and_shown(play):
    heard = play(USI_Ponder=True, MultiPV=2)
    assert any("7g7e is illegal" in line for line in heard)
    assert heard[-3:] == [
        "info multipv 1 depth 3 score cp 40 pv 9g9f 1c1d",
        "info multipv 2 depth 9 score cp 20 pv 1g1f 1c1d",
        "bestmove 9g9f ponder 1c1d",
    ]


def test_the_options_choose_among_the_moves(play):
    assert choices(play, BookEvalDiff=20) == {"1g1f"}
    assert choices(play, BookEvalDiff=20, ConsiderBookMoveCount=False) == {"1g1f", "9g9f"}
    assert choices(play, BookDepthLimit=10) == {"5i5h"}
    assert choices(play, "startpos moves 9g9f") == {"1a1b"}
    assert choices(play, "startpos moves 1g1f", BookEvalWhiteLimit=-20, BookEvalDiff=99) == {"1c1d"}
    assert play(go="nodes 2 searchmoves 5i5h 2g2f")[-2].endswith("score cp -200 pv 5i5h")


@pytest.mark.parametrize(
    "case",
    [
        {"position": "startpos moves 2g2f"},
        {"position": "startpos moves 5i5h 5a5b 5h5i 5b5a"},
        {"position": "startpos moves 1g1f", "BookMoves": 1},
        {"BookEvalBlackLimit": 41},
        {"USI_OwnBook": False},
        {"BookFile": "no_book"},
        {"BookFile": "<empty>"},
    ],
)
def test_the_search_plays_where_the_book_does_not(play, case):
    assert is_from_book(play(BookMoves=1))
    heard = play(**case)
    assert not is_from_book(heard) and " nodes " in heard[-2]


def test_analysis_searches_and_pondering_waits(play, ask):
    play()
    assert not is_from_book(ask("go infinite", "stop"))
    ask("go ponder", until="info depth")
    assert ask("isready", until="readyok") == ["readyok"]
    assert ask("ponderhit") == ["bestmove 9g9f"]


def test_a_changed_book_is_read_again_at_isready(play, ask, path):
    play()
    write_book(path, ["# edited in a GUI", *db_lines({"startpos": ["4g4f"]})])
    heard = play()
    assert "playing without the book" in heard[0] and " nodes " in heard[-2]
    assert ask("isready", "go nodes 2")[-1] == "bestmove 4g4f"


@pytest.mark.slow
def test_the_given_book_is_the_default_and_must_load(model, path):
    heard, commands = [], ["setoption name BookFile value <empty>", "isready", "go nodes 2"]
    session = Session(model, Config(), -1, heard.append, path)
    session.serve(commands)
    assert heard[-1] == "bestmove 9g9f"
    path.unlink()
    with pytest.raises(KifumillError):
        session.serve(commands)
    assert heard[-1].startswith(f"info string cannot read {path}")


def test_the_engine_is_named_after_its_model(ask, tmp_path):
    assert ask("usi", until="usiok")[0] == "id name kifumill a model"
    (run := tmp_path / "demo.2").mkdir()
    paths = [run, run / "models/000012.onnx", run / "models/mine.onnx", tmp_path / "a\nb.onnx"]
    names = [engine_name(path).removeprefix("kifumill ") for path in paths]
    assert names == ["demo.2", "demo.2-000012", "mine", "a?b"]
