"""Runs the commands of the README and the tutorial, as they stand in the Markdown.

They are scaled down by three rules:

- `configs/cpu.toml` is the tests' tiny config.
- `--games` and `--steps` are at most `MOST`.
- `kifumill run` is stopped once it has published a new model, in place of its `--duration`.

A command that installs or needs a GPU is not run. It is checked against the command line's parser
or the Makefile.
"""

import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import kifumill
from kifumill.cli import app
from kifumill_core.config.loading import load_config
from scripts.checks.harness import TINY, Command, status_of
from tests.docs.pages import ROOT, shell_commands
from tests.learning import needs_chainer

pytestmark = [needs_chainer, pytest.mark.slow, pytest.mark.usefixtures("few_health_samples")]
MOST = 4
MAKEFILE = (ROOT / "Makefile").read_text()


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    """Stands in for a clone. It also undoes what a command sets up for its whole process."""
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(TINY, tmp_path / "configs" / "cpu.toml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)


def follow(page):
    for words in shell_commands(ROOT / page):
        match words:
            case ["kifumill", *arguments]:
                do_kifumill(arguments)
            case ["make", target]:
                do_make(target)
            case [".", script]:
                assert f"VENV ?= {script.removesuffix('/bin/activate')}\n" in MAKEFILE
            case ["head", *_]:
                assert subprocess.check_output(words)
            case _:
                pytest.fail(f"this test does not know how to run {shlex.join(words)}")


def do_make(target):
    """Only the target's own `kifumill` commands are done, and not what it depends on."""
    rule = re.search(rf"^{target}:.*\n((?:\t.*\n)+)", MAKEFILE, re.MULTILINE)
    assert rule, f"the Makefile has no target {target}"
    for arguments in re.findall(r'"\$\(BIN\)/kifumill" (.*)', rule[1]):
        do_kifumill(shlex.split(arguments))


def do_kifumill(arguments):
    name, *words = arguments
    typer.main.get_command(app).commands[name].make_context(name, list(words))
    for config in (word for word in words if word.endswith(".toml")):
        load_config(Path(config))
    if name == "setup" or {"--gpu", "--gpus"} & set(words):
        return
    for index, word in enumerate(words):
        if word in ("--games", "--steps"):
            words[index + 1] = str(min(MOST, int(words[index + 1])))
    if name == "run":
        run_to_a_new_model(words)
    else:
        result = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output


def run_to_a_new_model(words):
    duration = words.index("--duration")
    del words[duration : duration + 2]
    run = Path(words[words.index("--dir") + 1])
    before = status_of(run).generation or 0
    with Command(Path("run.log").absolute(), "run", *words) as launcher:
        launcher.until(lambda: (status_of(run).generation or 0) > before, "a new model")
        assert launcher.stop() == 0, launcher.output


def positions_in(path):
    return sum(len(batch.valid) for batch in kifumill.batches(path))


def test_the_readme_leads_to_a_model_and_its_games():
    follow("README.md")
    assert status_of(Path("runs/demo")).generation >= 1
    assert positions_in("games.hcpe3") == positions_in("runs/demo") > 0


def test_the_tutorial_leads_to_a_model_and_a_data_set():
    follow("docs/tutorial.md")
    assert status_of(Path("runs/tutorial")).generation >= 2
    assert Path("runs/tutorial/report.html").stat().st_size
    assert 0 < positions_in("train.psv") <= positions_in("games.psv") == positions_in("games.hcpe3")
    assert status_of(Path("runs/student")).generation >= 1
