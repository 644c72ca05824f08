import json
import time

import msgspec
import pytest
from typer.testing import CliRunner

from kifumill.bench import gpu_check
from kifumill.bench.check_report import CheckReport, PlayTrial
from kifumill.bench.device_report import read_report
from kifumill.bench.peak import flops_a_position
from kifumill.cli import app
from kifumill.machine.cases import Case, OutOfTime, cases_for, in_own_process
from kifumill_core.config.learning import NetworkSettings
from tests.learning import needs_torch

TRIAL = PlayTrial("a device", 1, 1000, 1, 1, None, games=9, steps=9, generation=1)


def check(tmp_path, *words):
    path = tmp_path / "check.json"
    options = ["--gpu", "-1", "--seconds", "0.01", "--save", str(path), *words]
    result = CliRunner().invoke(app, ["bench", "check", *options], catch_exceptions=False)
    return result.exit_code, msgspec.json.decode(path.read_bytes(), type=CheckReport)


@pytest.fixture
def played(monkeypatch):
    """The settings of each run that would have been started."""
    runs = []
    monkeypatch.setattr(gpu_check, "in_own_process", lambda work, *rest, seconds: work(*rest))
    monkeypatch.setattr(gpu_check, "play_trial", lambda _, sets, *__: runs.append(sets) or TRIAL)
    return runs


@needs_torch
def test_every_back_end_is_proved_and_the_fastest_plays(tmp_path, played):
    status, report = check(tmp_path)
    assert (status, report.failures, report.skipped) == (0, [], [])
    assert [proof.agrees for proof in report.proofs] == [True] * len(cases_for(-1))
    backend, *_, precision = max(report.proofs, key=lambda each: each.evals_per_second).case.split()
    wanted = {f"evaluator.backend={backend}", f"evaluator.precision={precision}"}
    assert [wanted <= set(settings) for settings in played] == [True, True]
    assert len(read_report(tmp_path / "check.json").speeds) == len(report.proofs) >= 4


def test_a_back_end_with_wrong_answers_fails_the_check_and_does_not_play(
    tmp_path, played, monkeypatch
):
    real = Case.open
    other = gpu_check.lively_model(NetworkSettings(blocks=1))
    monkeypatch.setattr(gpu_check, "cases_for", lambda gpu: [Case(gpu, "onnxruntime", "fp32")])
    monkeypatch.setattr(Case, "open", lambda case, _, size: real(case, other, size))
    status, report = check(tmp_path)
    assert (status, played, report.speeds) == (1, [], [])
    assert report.failures[0].startswith("onnxruntime fp32 differs from the CPU")


def test_what_there_is_no_time_for_is_listed(tmp_path, played):
    status, report = check(tmp_path, "--limit", "1")
    assert status == 1 and report.proofs == []
    assert "onnxruntime int8: there was no time left, so raise --limit" in report.skipped


def test_a_case_that_hangs_is_ended():
    with pytest.raises(OutOfTime):
        in_own_process(time.sleep, 1000, seconds=0.1)


def test_a_real_run_is_watched_and_stopped():
    settings = ["learner.enabled=false", "rating.share=0", "selfplay.max_plies=10"]
    trial = gpu_check.play_trial(None, settings, -1, seconds=6)
    assert trial.device.endswith(("int16", "int8")) and trial.evals_per_second > 0
    assert trial.games > 0 and 0 < trial.device_busy <= 1


def test_the_arithmetic_of_a_network_is_counted():
    convolutions = 9 * 62 * 192 + 57 * 192 + 20 * 9 * 192 * 192 + 192 * (27 + 24)
    dense = 5 * 192 * 192 + 24 * 81 * 192 + 192
    found = flops_a_position(NetworkSettings(blocks=10, channels=192))
    assert found == 2 * (81 * convolutions + dense)


def test_a_check_of_format_1_opens_whole(pytestconfig):
    text = (pytestconfig.rootpath / "tests/data/formats/check-1.json").read_text()
    assert msgspec.to_builtins(msgspec.json.decode(text, type=CheckReport)) == json.loads(text)
