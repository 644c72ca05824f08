import itertools
import json
import re
import time

import pytest
from typer.testing import CliRunner

from generator.evaluators.standin import StandIn
from kifumill.bench.simulated_device import SimulatedDevice
from kifumill.cli import app
from kifumill_core.jit.wide import has_pair_products

SMALL = ["worker.batch_size=8", "worker.games=32", "worker.cache_mb=1"]


def bench(*words, settings=SMALL):
    overrides = [word for setting in settings for word in ("--set", setting)]
    result = CliRunner().invoke(app, ["bench", *words, "--json", *overrides])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "seconds_counted"), [(1, 1000), (2, 0.3)])
def test_search_is_puct_800_and_counts_by_the_right_clock(monkeypatch, threads, seconds_counted):
    """One thread is timed by the CPU, which here claims 1,000 s. More are timed by the wall."""
    rows, readings, evaluate = [], itertools.count(0, 1000), StandIn.evaluate

    def read_cpu_clock():
        rows.append(None)
        return next(readings)

    def count(network, leaves, count):
        rows.append(count)
        evaluate(network, leaves, count)

    monkeypatch.setattr(time, "process_time", read_cpu_clock)
    monkeypatch.setattr(StandIn, "evaluate", count)
    result = bench("search", "--threads", str(threads), "--seconds", "0.3")
    assert (result["algorithm"], result["simulations"]) == ("puct", 800)
    leaves = sum(filter(None, rows[rows.index(None) :]))
    assert result["evals_per_cpu_second"] == pytest.approx(leaves / 1000)
    assert seconds_counted * 0.999 < leaves / result["evals_per_second"] < seconds_counted + 30


def test_search_starts_from_the_openings(tmp_path):
    (tmp_path / "kings.sfen").write_text("4k4/9/9/9/9/9/9/9/4K4 b - 1\n")
    options = ["--openings", str(tmp_path / "kings.sfen"), "--seconds", "0.3"]
    result = bench("search", "--algorithm", "gumbel", *options)
    assert result["algorithm"] == "gumbel"
    assert 0 < result["moves_per_leaf"] <= 8


@pytest.mark.slow
def test_feed_swaps_models_and_keeps_batches_full():
    result = bench("feed", "--seconds", "1", settings=[*SMALL, "network.blocks=1"])
    assert result["model_swaps"] >= 1
    assert re.fullmatch(r"1x192, .* on the CPU, int(8|16)", result["models"])
    assert result["batch_fill"] == 1


@pytest.mark.parametrize(("in_flight", "busy", "pause"), [(1, 1.3 / 1.65, 0.35), (2, 1, 0)])
def test_the_simulated_device_hides_its_copies_only_behind_another_batch(in_flight, busy, pause):
    device, answered = SimulatedDevice(compute_seconds=1.3), [0.0] * in_flight
    for _ in range(200):
        answered.append(device.book(answered.pop(0)))
    assert device.usage(16.5, 165) == pytest.approx((busy, pause), abs=1e-6)


@pytest.mark.slow
def test_worker_spools_its_games():
    tiny = ["network.blocks=1", "network.channels=8", "search.simulations=1"]
    result = bench("worker", "--seconds", "0.5", settings=[*SMALL, *tiny, "selfplay.max_plies=2"])
    assert result["games_spooled"] > 0
    assert ("Numba" if has_pair_products() else "ONNX Runtime") in result["evaluator"]
