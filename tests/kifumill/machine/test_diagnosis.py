import json

import pytest
from typer.testing import CliRunner

from generator.evaluators.accuracy import Drift
from kifumill.cli import app
from kifumill.machine import cases, diagnosis, own_process


def doctor(*words):
    result = CliRunner().invoke(app, ["doctor", "--json", *words], catch_exceptions=False)
    return result.exit_code, {found["subject"]: found for found in json.loads(result.stdout)}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(own_process, "in_own_process", lambda function, *rest: function(*rest))


@pytest.mark.slow
def test_every_part_is_reported_and_the_cpus_back_ends_agree():
    status, findings = doctor("--gpu", "-1")
    assert status == 0
    assert {"driver", "CUDA", "cuDNN", "CuPy", "providers", "TensorRT"} <= findings.keys()
    assert all(bool(found["fix"]) == (found["state"] != "ok") for found in findings.values())
    assert {findings[str(case)]["state"] for case in cases.cases_for(-1)} == {"ok"}


def test_a_back_end_that_disagrees_is_broken(monkeypatch):
    monkeypatch.setattr(cases, "drift_from_cpu", lambda *_: Drift(0.0, 0.0, largest=2e-4))
    status, findings = doctor("--gpu", "-1")
    assert (status, findings["chainer Winograd fp32"]["state"]) == (1, "broken")
    assert findings["onnxruntime int8"]["state"] == "ok"


def test_a_gpu_that_is_not_there_fails_the_check():
    status, findings = doctor("--gpu", "99")
    assert (status, findings["GPU 99"]["state"]) == (1, "broken")


def test_both_runtimes_at_once_are_a_fault(monkeypatch):
    monkeypatch.setattr(diagnosis, "installed_version", lambda package: "1.0")
    status, findings = doctor()
    assert status == 1 and "setup --gpu" in findings["providers"]["fix"]
