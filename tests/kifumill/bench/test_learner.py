"""`bench learner` and `bench replay` run, and report consistent figures."""

import json

from typer.testing import CliRunner

from kifumill.cli import app
from tests.learning import needs_chainer

pytestmark = needs_chainer


def bench(arguments):
    result = CliRunner().invoke(app, ["bench", *arguments.split(), "--seconds=0", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_bench_learner_names_what_it_measured():
    found = bench("learner --blocks=1 --channels=8 --batch-size=4")
    assert found.pop("samples_per_second") > 0
    device = "Chainer on the CPU, Winograd, fp32"
    assert found == {"device": device, "blocks": 1, "channels": 8, "threads": 1, "batch_size": 4}


def test_bench_replay_times_both_windows_and_a_step():
    found = bench("replay --small=100 --large=20000 --batch-size=2")
    assert (found["small_window"], found["large_window"]) == (100, 20_000)
    assert all(value > 0 for value in found.values())
