import json
import os
import re

import msgspec
import pytest
from typer.testing import CliRunner

from kifumill.bench import devices
from kifumill.bench.device_report import Speed, print_reports, read_report, recommend
from kifumill.bench.evaluator import bench_evaluator
from kifumill.cli import app
from kifumill.machine.cases import cases_for
from kifumill.machine.own_process import in_own_process
from kifumill_core.config.loading import load_config
from kifumill_core.system.errors import KifumillError
from tests.models import foreign_model


@pytest.fixture
def sample(pytestconfig):
    return pytestconfig.rootpath / "tests/data/formats/devices-1.json"


def invoke(*words):
    return CliRunner().invoke(app, ["bench", "devices", *map(str, words)], catch_exceptions=False)


def test_a_report_of_format_1_opens_whole(sample):
    assert msgspec.to_builtins(read_report(sample)) == json.loads(sample.read_text())


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "report.json"
    for text, message in [
        ("[", "not a device"),
        ("{}", "not a device"),
        ('{"format": 2}', "upgrade"),
    ]:
        path.write_text(text)
        with pytest.raises(KifumillError, match=message):
            read_report(path)


def test_machines_print_side_by_side(sample, capsys):
    first = read_report(sample)
    faster = [msgspec.structs.replace(first.speeds[0], evals_per_second=12345)]
    print_reports([first, msgspec.structs.replace(first, machine="[bold]", speeds=faster)])
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines()]
    assert ["sample", "sample", "[bold]", "[bold]"] in rows
    assert ["CPU", "onnxruntime", "int8", "off", "16", "9,000", "-", "12,345", "-"] in rows
    assert ["CPU", "chainer", "fp32", "off", "16", "3,000", "1,000", "-", "-"] in rows
    advised = load_config(None, re.findall(r"--set (\S+)", printed))
    assert (advised.evaluator.precision, advised.worker.batch_size) == ("int8", 16)


def test_the_smallest_batch_near_the_peak_is_advised_with_threads_to_feed_it():
    rates = {128: 150_000, 256: 290_000, 512: 300_000}
    speeds = [Speed("GPU 0", "tensorrt", "fp16", True, *pair, None) for pair in rates.items()]
    (advice,) = recommend(speeds, search_rate=100_000, cores=16)
    assert (advice.choice.batch_size, advice.threads) == (256, 8)
    (advice,) = recommend(speeds, search_rate=100_000, cores=4)
    assert (advice.threads, advice.threads_needed) == (3, 8)


@pytest.mark.slow
def test_every_case_on_the_cpu_is_measured_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "in_own_process", lambda function, *rest: function(*rest))
    small = "--set", "network.blocks=1", "--set", "network.channels=8"
    path = tmp_path / "here.json"
    invoke("--gpus", -1, "--batch-sizes", "4,2", "--seconds", 0.01, "--save", path, *small)
    report = read_report(path)
    assert report.skipped == [] and len(report.recommendations) == 1
    assert [speed.batch_size for speed in report.speeds] == [2, 4] * len(cases_for(-1))
    trained = {speed.backend for speed in report.speeds if speed.training_samples_per_second}
    assert trained == {case.backend for case in cases_for(-1)} - {"onnxruntime", "numba"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batch-sizes", "0"], "from 1 to 16384"),
        (["--gpus", "first"], "--gpus first"),
        (["--gpus", "99"], "GPU 99"),
        (["--save", "no/such/folder.json"], "cannot save"),
        (["--compare", "a.json", "b.json"], "for each file"),
    ],
)
def test_mistakes_are_refused_before_anything_is_measured(words, message):
    with pytest.raises(KifumillError, match=message):
        invoke(*words)


def test_a_case_that_crashes_does_not_end_the_benchmark():
    with pytest.raises(KifumillError, match="crashed"):
        in_own_process(os._exit, 1)


def test_the_evaluator_benchmark_reports_what_int8_costs():
    result = bench_evaluator(foreign_model(batch=4).SerializeToString(), (), 16, seconds=0.01)
    assert result.batch_size == 4 and result.evaluator.endswith("int8")
    assert 0 < result.policy_kl < 0.01 and result.ratio > 0
