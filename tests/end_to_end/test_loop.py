"""The whole loop, with real processes and sockets."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from kifumill import read_games
from kifumill.api.own_settings import config_for
from kifumill_core.network.chainer.setup import chainer_installed
from scripts.checks.harness import TINY, has_ended, status_of, wait_for
from tests.games import assert_legal

NO_LEARNER = ("--set", "learner.enabled=false")
needs_chainer = pytest.mark.skipif(not chainer_installed(), reason="run `kifumill setup`")


@pytest.mark.slow
@needs_chainer
def test_two_workers_feed_a_trainer_whose_models_come_back(kifumill, run, tmp_path):
    for name in ("trainer", "generator"):  # a user's own files, in the current folder
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    launcher = kifumill("run", TINY, "--dir", run, "--gpus", "-1,-1")
    launcher.until(lambda: status_of(run).generation, "a new model")

    def workers_on_new_models():
        return {game.worker for game in read_games(run) if game.models.min() >= 1}

    launcher.until(lambda: len(workers_on_new_models()) == 2, "both workers to use it")
    children = launcher.children()
    assert children.keys() == {"collector", "learner", "rater", "worker 0", "worker 1"}
    os.killpg(launcher.process.pid, signal.SIGINT)
    launcher.until_it_says("stopping")
    assert launcher.stop(signal.SIGINT) == 0, launcher.output
    assert all(map(has_ended, children.values()))
    assert not list(run.glob("spools/*/outbox/*/*.kmb")), "workers drain before the collector stops"
    assert launcher.output.count("saved 8 unfinished") == 2
    assert not re.search("error|restarting|Traceback|\x1b", launcher.output), launcher.output

    games = list(read_games(run))
    assert len({game.id for game in games}) == len(games)
    assert len({tuple(game.moves) for game in games}) == len(games)
    assert games[0].models.max() == 0
    for game in games[:100] + games[-100:]:
        assert_legal(game)
    summary = launcher.output.partition("\ntime")[2]
    assert f"{len(games):,} in {run}/shards" in summary
    assert re.search(r"latest.onnx\n(.*\n)?.*positions/s, batch fill \d+%", summary)
    losses = r"policy [\d.]+, value [\d.]+, soft_policy [\d.]+, material [\d.]+"
    assert re.search(rf"training loss +{losses} -> policy", summary)

    status = kifumill("status", run, "--json")
    assert status.wait() == 0
    state = json.loads(status.output)
    assert (state["games"], state["positions"]) == (len(games), sum(map(len, games)))
    newest = run / "models" / f"{state['generation']:06d}.onnx"
    assert newest.read_bytes() == (run / "models" / "latest.onnx").read_bytes()
    assert (state["address"], state["workers"]) == (None, [])


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_orphan_and_the_folder_alone_resumes(kifumill, run):
    command = ("run", TINY, "--dir", run, *NO_LEARNER, "--set", "worker.save_seconds=3600")
    first = kifumill(*command)
    first.until(lambda: status_of(run).games, "games")

    rival = kifumill("trainer", TINY, "--dir", run, *NO_LEARNER, "--bind", "tcp://127.0.0.1:*")
    assert rival.wait() == 2
    assert re.fullmatch("kifumill: a trainer is already running .*\n", rival.output)

    first.children()["collector"].kill()
    first.until_it_says("collecting games at", times=2)
    children, before = first.children(), status_of(run).games
    first.stop(signal.SIGKILL)
    second = kifumill("run", "--dir", run, "--duration", "1s")
    wait_for(lambda: all(map(has_ended, children.values())), "the orphans to end")
    assert second.wait() == 0, second.output
    assert "playing on 8 unfinished games" in second.output and "changes" not in second.output
    assert status_of(run).games > before


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel(run):
    ours, theirs = pty.openpty()
    arguments = ["trainer", TINY, "--dir", run, *NO_LEARNER, "--bind", "tcp://127.0.0.1:*"]
    with subprocess.Popen(
        [sys.executable, "-m", "kifumill", *arguments, "--duration", "1s"],
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
    ) as launcher:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as screen, suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    assert launcher.returncode == 0
    assert re.search(rb"collector +serving on tcp://127.0.0.1:\d+", shown)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is shown again"


@pytest.mark.slow
def test_a_mistake_that_a_child_finds_ends_the_run_with_one_line(kifumill, run, tmp_path):
    (tmp_path / "bad.onnx").write_text("not a model")
    launcher = kifumill("run", "--dir", run, *NO_LEARNER, "--set", "network.first_model=bad.onnx")
    assert launcher.wait() == 2
    assert re.match(r"kifumill: .*bad\.onnx", launcher.output.splitlines()[-1])
    assert not re.search("restarting|Traceback", launcher.output)
    assert config_for("run", run, None, []).network.first_model == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "search.simulation=3"], "did you mean search.simulations"),
        (["run", *NO_LEARNER, "--gpus", "999"], "GPU"),
        (["trainer", "--keys", "gone"], "gone"),
        (["generate", "--games", "1", "--openings", "gone.sfen"], "gone.sfen"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(kifumill, run, arguments, message):
    command = kifumill(*arguments, "--dir", run)
    assert command.wait() == 2
    assert re.fullmatch(f"kifumill: .*{message}.*\n", command.output)
    assert not run.exists()
