"""Two ranks on the CPU, as processes."""

import signal

import pytest

from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.learner import read_learner_report
from scripts.checks.harness import TINY, Command, has_ended, wait_for
from tests.learning import needs_torch, run_with_games
from trainer.learner.checkpoints import load_checkpoint

pytestmark = needs_torch
SETTINGS = """
    learner.backend=torch learner.gpus=[-1,-1] learner.rank_silence_seconds=6 learner.held_out=0
    learner.samples_per_position=1 learner.learning_rate=0.01
"""


def command(tmp_path, name, *words):
    settings = [word for setting in SETTINGS.split() for word in ("--set", setting)]
    return Command(tmp_path / "log", name, TINY, "--dir", tmp_path / "run", *settings, *words)


@pytest.mark.slow
def test_ranks_keep_to_the_pace_restart_together_and_stop_together(tmp_path):
    run = run_with_games(tmp_path / "run", range(16), plies=20)

    def waits_at(step, window):
        def is_there():
            report = read_learner_report(run)
            return report and (report.state, report.step, report.window) == (
                "waiting",
                step,
                window,
            )

        learner.until(is_there, f"step {step}")

    with command(tmp_path, "learner") as learner:
        waits_at(320 // 16, window=320)
        old = learner.children()
        old["rank 1"].suspend()
        run_with_games(run.path, range(16, 20), plies=20)
        waits_at(400 // 16, window=400)
        assert "going on from step 20" in learner.output and all(map(has_ended, old.values()))
        new = learner.children()
        new["rank 1"].send_signal(signal.SIGTERM)
        assert learner.wait() == 0 and "Traceback" not in learner.output
        wait_for(lambda: all(map(has_ended, new.values())), "the ranks to end")
    assert load_checkpoint(run).progress.samples == 400
    assert [entry.step for entry in read_learner_history(run)] == [10, 20, 25]


@pytest.mark.slow
def test_all_ranks_go_back_after_a_divergence_and_train_outlives_a_killed_one(tmp_path):
    run = run_with_games(tmp_path / "run")
    words = "--steps", 300, "--set", "learner.learning_rate=60"
    with command(tmp_path, "train", *words) as train:
        train.until(run.saved_step, "a checkpoint")
        train.children()["rank 0"].kill()
        assert train.wait() == 0 and "Traceback" not in train.output
    assert "diverged" in train.output and "a rank was lost (killed" in train.output
    progress = load_checkpoint(run).progress
    assert 200 < progress.step <= 300 and progress.rate_scale * 60 < 30
    assert read_learner_history(run)[-1].step == progress.step
