"""`bench learner` and `bench replay` run, and report consistent figures."""

import json

import pytest
from typer.testing import CliRunner

from kifumill.cli import app
from tests.learning import needs_chainer

pytestmark = needs_chainer


def bench(arguments):
    result = CliRunner().invoke(app, ["bench", *arguments.split(), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_bench_learner_names_what_it_measured():
    found = bench("learner --blocks=1 --channels=8 --batch-size=4 --seconds=0")
    assert found.pop("samples_per_second") > 0
    device = "Chainer on the CPU, Winograd, fp32"
    assert found.pop("block") == "residual"
    assert found == {"device": device, "blocks": 1, "channels": 8, "threads": 1, "batch_size": 4}


@pytest.mark.slow
def test_bench_replay_times_both_windows_and_a_step():
    found = bench("replay --small=100 --large=20000 --batch-size=2 --seconds=0")
    assert (found["small_window"], found["large_window"]) == (100, 20_000)
    assert all(value > 0 for value in found.values())


def test_bench_window_fills_the_window_that_was_asked_for():
    found = bench("window --samples=20000")
    assert 19_000 < found["samples"] < 22_000 and found["samples_per_second"] > 0


@pytest.mark.slow
def test_a_simulated_device_that_the_games_cannot_feed_shows_as_idle():
    """800 positions a second allow 400 samples, and the device would take 4,000."""
    settings = "--set=learner.samples_per_position=0.5 --set=learner.min_window=500"
    found = bench(f"keep-up --device=4000 --arrivals=800 --seconds=2 {settings}")
    assert 0 < found["device_busy"] < 0.5 and found["newest_sample_seconds"] > 0
