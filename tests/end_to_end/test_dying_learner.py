"""A run whose learner dies says so, and does not end in success."""

import json
import signal

import pytest

from kifumill_core.config.loading import default_config_path
from scripts.checks.harness import TINY, has_ended, status_of, wait_for
from tests.learning import needs_chainer

pytestmark = needs_chainer
TRAINER = ("trainer", TINY, "--bind", "tcp://127.0.0.1:*")


def strike(launcher, number, times):
    for _ in range(times):
        learner = launcher.until(lambda: launcher.children().get("learner"), "a learner")
        learner.send_signal(number)
        wait_for(lambda learner=learner: has_ended(learner), "it to end")


@pytest.mark.slow
def test_a_learner_that_keeps_being_killed_ends_the_run(kifumill, run):
    launcher = kifumill(*TRAINER, "--dir", run)
    strike(launcher, signal.SIGKILL, 5)
    assert launcher.wait() == 2
    last_line = launcher.output.splitlines()[-1]
    assert "learning has stopped: the learner died 5 times" in last_line and "memory" in last_line
    status = kifumill("status", run, "--json")
    assert status.wait() == 0
    assert [alarm["kind"] for alarm in json.loads(status.output)["warnings"]] == [
        "learning_stopped"
    ]


@pytest.mark.slow
def test_games_may_still_be_collected_but_the_end_is_a_failure(kifumill, run):
    launcher = kifumill(*TRAINER, "--dir", run, "--set", "learner.essential=false")
    strike(launcher, signal.SIGSEGV, 5)
    launcher.until_it_says("is not restarted")
    worker = kifumill("worker", TINY, "--connect", run, "--games", "2")
    assert worker.wait() == 0
    assert "Segmentation fault" in status_of(run).troubles[0].message
    assert launcher.stop() == 2


@pytest.mark.slow
def test_a_learner_that_recovers_is_forgiven_and_a_new_shape_is_not_recorded(kifumill, run):
    launcher = kifumill("run", TINY, "--dir", run)
    strike(launcher, signal.SIGSEGV, 1)
    launcher.until(lambda: status_of(run).troubles, "the warning")
    launcher.until(lambda: not status_of(run).troubles, "a checkpoint")
    assert launcher.stop() == 0, launcher.output

    settings = (run / "config.toml").read_text()
    assert "channels = 8\n" in settings
    forgetful = kifumill("run", default_config_path(), "--dir", run)
    assert forgetful.wait() == 2
    assert "network.blocks = 1 and network.channels = 8" in forgetful.output
    assert (run / "config.toml").read_text() == settings
