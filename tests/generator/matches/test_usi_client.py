import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest

from generator.matches.engines import find_engine
from generator.matches.usi_client import EngineError, EngineRunner
from kifumill_core.shogi.position import Position
from tests.cases import CASES


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CASES / "engine_needs_its_folder", "own")
    (script := Path("own/engine.sh")).chmod(0o755)
    return script


def first_move(name):
    with closing(EngineRunner(find_engine(name), 60, threading.Event())) as runner:
        return runner.ask(Position()).word


def test_an_engine_plays_from_any_folder(script):
    for command in (script, script.absolute(), f"{script} --quiet -t 2"):
        assert first_move(f"usi:{command}") == "resign"


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("engine", []),
        ("own/engine.sh --model m.onnx", []),
        ("/usr/bin/python3 -m engine", []),
        ("own/engine.sh", ["EvalDir=own"]),
    ],
)
def test_a_command_that_may_name_a_file_starts_in_the_current_folder(command, options):
    assert find_engine(f"usi:{command}", options=options).own_folder() is None


def test_a_failure_quotes_the_engines_last_words():
    Path("own/weights.txt").unlink()
    with pytest.raises(EngineError, match=r"readyok after saying 'cannot open weights\.txt': run"):
        first_move("usi:own/engine.sh")


def test_a_flood_of_errors_blocks_nothing_and_its_end_is_quoted_as_text(script):
    script.write_text(
        "#!/bin/sh\nread a; echo Welcome; echo usiok; read a; echo readyok; read a; read a\n"
        "echo info string no memory; seq 50000 >&2; printf 'a\\033b' >&2\n"
    )
    with pytest.raises(EngineError) as caught:
        first_move(f"usi:{script}")
    assert str(caught.value).endswith("bestmove after saying 'no memory', '50000', 'a\\x1bb'")
