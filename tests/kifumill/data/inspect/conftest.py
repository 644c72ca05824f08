import logging
import signal
import sys

import pytest

from kifumill.cli import main


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs `kifumill inspect` in `tmp_path`, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kifumill", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
