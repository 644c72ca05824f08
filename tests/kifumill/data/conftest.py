import sys

import pytest

from kifumill.cli import data, main
from tests.games import random_game
from tests.kifumill.data.examples import run_with


@pytest.fixture
def kifumill(tmp_path, monkeypatch, capsys):
    """Runs a command line in `tmp_path`, and gives its status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data, "start_logging", lambda: None)  # pytest has the log
    monkeypatch.setattr(data.signal, "signal", lambda *_: None)
    run_with(tmp_path / "run", [random_game(1, 10), random_game(2, 20)])

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kifumill", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
