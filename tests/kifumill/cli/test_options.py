import importlib.metadata
import signal
import sys

import pytest
import typer
from typer.testing import CliRunner

import kifumill
from kifumill.cli import app, main
from kifumill_core.run.folder import RunFolder


def every_command(group=None, words=()):
    group = group or typer.main.get_command(app)
    for name, command in getattr(group, "commands", {}).items():
        yield (*words, name), command
        yield from every_command(command, (*words, name))


COMMANDS = dict(every_command())


def test_the_version_is_the_installed_one():
    assert kifumill.__version__ == importlib.metadata.version("kifumill")
    assert CliRunner().invoke(app, ["--version"]).stdout == f"kifumill {kifumill.__version__}\n"


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), *COMMANDS], ids=" ".join)
def test_help_answers_to_h_and_gives_flags_no_type(words):
    result = CliRunner().invoke(app, [*words, "-h"])
    assert result.exit_code == 0
    assert result.stdout.startswith("Usage:")
    assert "bool" not in result.stdout.lower()
    assert "..." not in result.stdout.partition("Commands:")[2]


def test_a_command_that_takes_a_gpu_takes_both_spellings():
    for words, command in COMMANDS.items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        if words != ("setup",):  # its --gpu is a switch
            assert ("--gpu" in flags) == ("--gpus" in flags), words


@pytest.mark.parametrize(
    ("words", "workers", "learner"),
    [
        ("run", [-1], -1),
        ("run --gpus 1,0,1", [1, 0, 1], 1),
        ("run --gpu 2", [2], 2),
        ("run --gpu 2 --gpu 3", [2, 3], 2),
        ("trainer --gpus 3", [], 3),
        ("trainer --gpu -1", [], -1),
    ],
)
def test_either_spelling_reaches_the_launcher(monkeypatch, words, workers, learner):
    plans = []
    monkeypatch.setattr("kifumill.launch.launcher.launch", lambda plan, quiet: plans.append(plan))
    CliRunner().invoke(app, [*words.split(), "--dir", "unused"], catch_exceptions=False)
    assert (list(plans[0].worker_gpus), plans[0].learner_gpu) == (workers, learner)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --gpu 0 --gpus 1", "not both"),
        ("trainer --gpus 0,1", "uses one GPU"),
        ("trainer --gpu -2", "not a GPU's ID"),
    ],
)
def test_a_mistaken_choice_of_gpus_is_named(words, message):
    result = CliRunner().invoke(app, [*words.split(), "--dir", "unused"])
    assert result.exit_code != 0
    assert message in f"{result.exception} {result.output}"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("words", ["export run a.hcpe", "import a.sfen --dir run", "verify run"])
def test_a_stop_before_the_work_is_done_gives_130(tmp_path, monkeypatch, words, number):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.sfen").write_text("startpos moves 7g7f")
    monkeypatch.setattr(RunFolder, "open", lambda _: signal.raise_signal(number))
    monkeypatch.setattr(sys, "argv", ["kifumill", *words.split()])
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP
    handlers = {each: signal.getsignal(each) for each in numbers}
    try:
        with pytest.raises(SystemExit) as ending:
            main()
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    assert ending.value.code == 130
