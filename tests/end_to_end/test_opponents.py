"""Engines as opponents, through the commands."""

import pytest

from kifumill import read_games
from kifumill.monitor.overview import read_overview
from kifumill_core.records.engine_side import engine_side
from kifumill_core.run.folder import RunFolder
from scripts.checks.harness import TINY, status_of
from tests.usi_engine import opponent


def against(*fault):
    return "--set", f"selfplay.opponent={opponent(*fault)}", "--set", "selfplay.opponent_share=1"


def warnings(run):
    found = read_overview(RunFolder.open(run)).warnings
    return " ".join(alarm.message for alarm in found if alarm.kind == "opponent")


@pytest.mark.slow
def test_a_worker_runs_its_trainers_engine_only_if_its_own_config_names_it(kifumill, run, tmp_path):
    options = "--dir", run, "--bind", "tcp://127.0.0.1:*", "--set", "learner.enabled=false"
    trainer = kifumill("trainer", TINY, *options, *against("crash", 1))
    address = trainer.until(lambda: status_of(run).address, "the trainer")
    wary = kifumill("worker", TINY, "--connect", address)
    wary.until(lambda: status_of(run).games and "does not allow" in warnings(run), "a warning")
    assert wary.stop() == 0, wary.output
    assert wary.output.count("playing without an opponent") == 1
    assert not (tmp_path / "faulted").exists()
    assert not any(map(engine_side, read_games(run)))

    willing = kifumill("worker", TINY, "--connect", address, *against("crash", 1))
    willing.until(lambda: any(map(engine_side, read_games(run))), "a game against the engine")
    willing.until(lambda: "1 games against engines were discarded" in warnings(run), "a warning")
    assert willing.stop() == 0, willing.output


@pytest.mark.slow
def test_generate_counts_a_crash_and_gives_up_on_an_engine_that_never_moves(kifumill, run):
    once = kifumill("generate", TINY, "--dir", run, "--games", 5, *against("crash", 3))
    assert once.wait() == 0, once.output
    assert "5 games against engines, 1 discarded" in once.output
    always = kifumill("generate", TINY, "--dir", run, "--games", 10**6, *against("5e5e", 0))
    assert always.wait() == 2
    assert "keeps failing" in always.output.splitlines()[-1]


@pytest.mark.slow
def test_generate_refuses_an_engine_that_does_not_start_in_one_line(kifumill, run):
    options = "--dir", run, "--games", 1, "--set", "selfplay.opponent=usi:./missing"
    missing = kifumill("generate", TINY, *options)
    assert missing.wait() == 2
    assert missing.output.count("cannot start ./missing") == 1
