import ctypes
import json
import subprocess
import sys
import time

import msgspec
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from generator.evaluators.accuracy import Drift
from kifumill.bench.check import back_ends, cases, commands, gauge, processes
from kifumill.bench.check.order import Order
from kifumill.bench.check.play import play_alone
from kifumill.bench.check.report import CheckReport, MatchTrial, PlayTrial
from kifumill.bench.device_report import read_report
from kifumill.bench.peak import flops_a_position
from kifumill.cli import app
from kifumill.machine.cases import Case, cases_for, lively_model
from kifumill.machine.own_process import in_own_process
from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildTimeoutError
from tests.learning import needs_torch

TRIAL = PlayTrial("a device", 1, 1000, 1, 1, None, games=9, steps=9, generation=1)


def saved(tmp_path):
    return msgspec.json.decode((tmp_path / "check.json").read_bytes(), type=CheckReport)


def check(tmp_path, *only, limit=400):
    options = ["--gpu", "-1", "--seconds", "0.01", "--save", str(tmp_path / "check.json")]
    options += ["--limit", str(limit), *(word for each in only for word in ("--only", each))]
    result = CliRunner().invoke(app, ["bench", "check", *options], catch_exceptions=False)
    return result.exit_code, saved(tmp_path)


def states(report):
    return {case.name: case.state for case in report.cases}


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture(autouse=True)
def lacks(monkeypatch):
    """What is not installed. Cases run in this process, and runs are not started."""
    missing = {}
    monkeypatch.setattr(processes, "in_own_process", lambda work, *rest, **_: work(*rest))
    monkeypatch.setattr(back_ends, "survey", lambda _: ({}, missing, 1e5))
    monkeypatch.setattr(cases, "play_alone", lambda *_: TRIAL)
    monkeypatch.setattr(cases, "play_loop", lambda *_: TRIAL)
    return missing


@pytest.mark.slow
@needs_torch
def test_every_evaluator_and_learner_is_proved_and_timed(tmp_path):
    status, report = check(tmp_path, "evaluator", "learner")
    assert (status, report.failures, report.skipped) == (0, [], [])
    assert [proof.agrees for proof in report.proofs] == [True] * len(cases_for(-1))
    assert [learner.agrees for learner in report.learners] == [True, True]
    speeds = read_report(tmp_path / "check.json").speeds
    assert len(speeds) == len(report.proofs) and len(report.recommendations) == 1
    trained = {each.backend for each in speeds if each.training_samples_per_second}
    assert trained == {"chainer", "torch"}


def test_an_evaluator_with_wrong_answers_fails_and_is_not_recommended(tmp_path, monkeypatch):
    real, other = Case.open, lively_model(NetworkSettings(blocks=1))
    monkeypatch.setattr(Case, "open", lambda case, _, size: real(case, other, size))
    status, report = check(tmp_path, "fp32 onnx")
    assert (status, report.speeds, report.recommendations) == (1, [], [])
    assert report.failures[0].startswith("evaluator onnxruntime fp32: it differs from the CPU")


def test_wrong_attention_fails_an_evaluator_but_keeps_its_speed(tmp_path, monkeypatch):
    monkeypatch.setattr(back_ends, "drift_from_cpu", lambda *_: Drift(0.1, 0.1, 0.5))
    status, report = check(tmp_path, "fp32 onnx")
    assert (status, len(report.speeds)) == (1, 1)
    assert "with a small attention network, it differs from the CPU" in report.failures[0]


@pytest.mark.parametrize(("factor", "status"), [(1.005, 0), (1.02, 1), (np.nan, 1)])
def test_a_learner_is_held_to_the_losses_of_the_cpu(tmp_path, monkeypatch, factor, status):
    losses = np.array([5.0, 0.0])
    monkeypatch.setattr(back_ends, "cpu_losses", lambda _: losses)
    monkeypatch.setattr(back_ends, "learn", lambda *_: (factor * losses, 100.0))
    assert check(tmp_path, "learner chainer")[0] == status


def test_one_wrong_score_fails_a_relabel():
    wanted = np.array([-900, 0, 700], np.int16)
    scores = np.resize(wanted, 1000)
    assert commands.compare_scores(commands.Relabelled("", scores, 1), wanted).agrees
    scores[999] = 700
    assert not commands.compare_scores(commands.Relabelled("", scores, 1), wanted).agrees


def test_a_loop_that_plays_no_model_of_its_own_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "play_loop", lambda *_: msgspec.structs.replace(TRIAL, generation=0))
    status, report = check(tmp_path, "loop")
    assert status == 1 and states(report) == {"loop chainer": "failed", "loop torch": "failed"}


def test_a_killed_check_leaves_what_it_had_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "play_loop", raising(KeyboardInterrupt))
    _, report = check(tmp_path, "loop", "worker")
    assert report.worker == TRIAL
    assert list(states(report).values()) == ["passed", "running", "waiting"]


def test_a_word_that_matches_no_case_is_refused_with_the_names(tmp_path):
    with pytest.raises(KifumillError, match=r"'lop' matches no case.*worker alone, loop chainer"):
        check(tmp_path, "worker", "lop")
    assert not list(tmp_path.iterdir())


def test_a_missing_back_end_is_a_failure_only_if_it_was_asked_for(tmp_path, lacks):
    lacks[Case(-1, "torch", "fp32")] = "there is no PyTorch"
    status, report = check(tmp_path, "loop")
    assert (status, report.skipped) == (0, ["loop torch: there is no PyTorch"])
    assert check(tmp_path, "loop torch", "worker")[0] == 1


def test_a_case_for_which_there_is_no_time_is_a_failure(tmp_path):
    status, report = check(tmp_path, "worker", limit=1)
    assert (status, states(report), report.worker) == (1, {"worker alone": "no time"}, None)


def test_a_case_that_times_out_fails_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "play_alone", raising(ChildTimeoutError("it did not end")))
    monkeypatch.setattr(commands, "match", lambda *_: MatchTrial("a device", 2, 1))
    status, report = check(tmp_path, "worker", "match")
    assert (status, states(report)) == (1, {"worker alone": "timed out", "match": "passed"})
    assert "worker alone: it did not end" in (tmp_path / "check.log").read_text()


def test_a_case_that_hangs_is_ended():
    with pytest.raises(ChildTimeoutError):
        in_own_process(time.sleep, 1000, seconds=0.1)


def test_a_failed_case_leaves_its_traceback_and_no_process(tmp_path):
    orphan = "import subprocess as s; print(s.Popen(['sleep', '60'], process_group=0).pid); 1 / 0"
    with pytest.raises(KifumillError, match="non-zero exit status"):
        in_own_process(subprocess.check_call, [sys.executable, "-uc", orphan], log=tmp_path / "log")
    pid, _, printed = (tmp_path / "log").read_text().partition("\n")
    assert "ZeroDivisionError" in printed and "in check_call" in printed
    with pytest.raises(psutil.NoSuchProcess):  # or ZombieProcess, where nobody reaps orphans
        for _ in range(200):
            if psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(int(pid))
            time.sleep(0.05)


def test_the_gauge_reads_the_memory_and_load_of_its_own_gpu(monkeypatch):
    class Nvml:
        def nvmlInit_v2(self):
            return 0

        def nvmlDeviceGetHandleByPciBusId_v2(self, bus, _):
            return int(bus != b"bus 1")

        def nvmlDeviceGetMemoryInfo(self, _, memory):
            memory[:] = 80 << 30, 70 << 30, 10 << 30

        def nvmlDeviceGetUtilizationRates(self, _, rates):
            rates[:] = 97, 40

    monkeypatch.setattr(ctypes, "CDLL", lambda _: Nvml())
    monkeypatch.setattr(gauge, "visible_gpus", list)
    monkeypatch.setattr(gauge, "bus_id", "bus {}".format)
    assert (gauge.Gauge(1).memory_mb(), gauge.Gauge(1).utilisation()) == (10_240, 0.97)
    assert gauge.Gauge(0).memory_mb() is None


@pytest.mark.slow
def test_a_real_run_is_watched_and_stopped(tmp_path):
    trial = play_alone(Order(Config(), None, ["selfplay.max_plies=10"], -1, (), 0.01, 3), tmp_path)
    assert trial.device.endswith(("int16", "int8")) and trial.evals_per_second > 0
    assert trial.games > 0 and 0 < trial.device_busy <= 1


@pytest.mark.slow
def test_a_real_relabel_and_match_name_their_evaluators(tmp_path):
    order = Order(Config(), None, (), -1, (), 0.01, 1)
    found = commands.relabel(order, tmp_path)
    assert found.device.endswith("fp32") and len(set(found.scores)) > 100
    assert commands.match(order, tmp_path).device.endswith(("int16", "int8"))


def test_the_arithmetic_of_a_network_is_counted():
    convolutions = 9 * 62 * 192 + 57 * 192 + 20 * 9 * 192 * 192 + 192 * (27 + 48)
    dense = 5 * 192 * 192 + 48 * 192 + 192
    found = flops_a_position(NetworkSettings(blocks=10, channels=192))
    assert found == 2 * (81 * convolutions + dense)


def without_new_fields(opened, stored):
    if isinstance(stored, dict):
        return {key: without_new_fields(opened[key], stored[key]) for key in stored}
    if isinstance(stored, list):
        return [without_new_fields(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


def test_a_check_of_format_1_opens_whole(pytestconfig):
    path = pytestconfig.rootpath / "tests/data/formats/check-1.json"
    stored = json.loads(path.read_text())
    opened = msgspec.to_builtins(msgspec.json.decode(path.read_text(), type=CheckReport))
    assert without_new_fields(opened, stored) == stored
    assert len(read_report(path).speeds) == 4
