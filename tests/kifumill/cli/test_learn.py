"""`train --data`, `learner.test_file` and `kifumill test`."""

import dataclasses
import json
import signal

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

import kifumill
from kifumill.cli import app
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.weights import fold_norms
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import (
    encoded,
    moves_only,
    needs_chainer,
    needs_torch,
    rough_weights,
    teacher_file,
)
from tests.models import plain_answers

pytestmark = pytest.mark.usefixtures("few_health_samples")
TINY = ["network.blocks=1", "network.channels=8", "learner.batch_size=32", "learner.warmup_steps=2"]


def invoke(*words, settings=()):
    words = [*map(str, words), *(f"--set={each}" for each in settings)]
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@pytest.fixture(scope="module")
def games():
    results = [("black", "resign"), ("white", "resign"), (None, "move_limit")]
    return [
        dataclasses.replace(random_game(seed, 50), winner=winner, ending=ending)
        for seed, (winner, ending) in enumerate(results)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["hcpe", "hcpe3"])
def test_accuracy_counts_best_legal_moves_and_values_on_the_results_side(
    tmp_path, games, extension
):
    (model := tmp_path / "m.onnx").write_bytes(to_onnx(fold_norms(rough_weights())))
    found = json.loads(
        invoke("test", model, teacher_file(tmp_path / f"a.{extension}", games), "--json")
    )

    played, leaves = encoded(*map(moves_only, games)), new_leaves(150)
    leaves.features[:] = played.features
    leaves.offsets[1:] = played.legal().sum(axis=1).cumsum()
    leaves.labels[: leaves.offsets[-1]] = played.legal_indices % 2187
    _, logits, values = plain_answers(model.read_bytes(), leaves)
    spans = zip(leaves.offsets[:-1], leaves.offsets[1:], strict=True)
    best = [played.legal_indices[low + logits[low:high].argmax()] for low, high in spans]
    mover_wins = np.array([ply % 2 == winner for winner in (0, 1) for ply in range(50)])
    assert found == {
        "positions": 150,
        "policy_accuracy": np.mean(best == played.policy_indices),
        "value_accuracy": np.mean((values[:100] >= 0.5) == mover_wins),
        "policy_positions": 150,
        "value_positions": 100,
    }
    assert found["policy_accuracy"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [pytest.param("chainer", marks=needs_chainer), pytest.param("torch", marks=needs_torch)],
)
def test_files_are_learned_with_no_import_and_the_accuracy_shows_everywhere(
    tmp_path, games, backend
):
    first, second = (
        teacher_file(tmp_path / "a.psv", games[:2]),
        teacher_file(tmp_path / "b.hcpe3", games),
    )
    settings = [*TINY, f"learner.backend={backend}", f"learner.test_file={first}"]
    settings += ["learner.learning_rate=0.02", "learner.held_out=0.3", "learner.publish_steps=30"]
    run, files = tmp_path / "run", ["--data", first, "--data", second]
    printed = invoke("train", "--dir", run, "--steps", 60, *files, settings=settings)

    report, history = (
        read_learner_report(RunFolder.open(run)),
        read_learner_history(RunFolder.open(run)),
    )
    assert list(kifumill.read_games(run)) == [] and [entry.step for entry in history] == [30, 60]
    assert report.test.policy_accuracy > 0.15 and history[-1].test == report.test
    assert invoke("test", run, first).strip() == str(report.test)
    invoke("report", run, "--out", tmp_path / "report.html")
    for text in (printed, invoke("status", run), (tmp_path / "report.html").read_text()):
        assert str(report.test) in text and f"on {report.held_out_positions} positions" in text
    (events,) = (run / "tensorboard" / "learner").iterdir()
    last = Event.FromString(_records(events.read_bytes())[-1])
    shown = {value.tag: value.simple_value for value in last.summary.value}
    assert (last.step, shown["positions/test"]) == (60, 100)
    assert shown["positions/held_out"] == report.held_out_positions > 0
    assert shown["policy_accuracy/test"] == pytest.approx(report.test.policy_accuracy)


def _records(data):
    """A TFRecord is its length and its data, each followed by a checksum."""
    records = []
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        records.append(data[12:end])
        data = data[end + 4 :]
    return records


@needs_chainer
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data nothing.hcpe", "No such file"),
        ("--data a.hcpe --set learner.test_file=nothing.psv", "No such file"),
        ("--data a.hcpe --score-scale 0", "--score-scale 0 is not between"),
        ("--score-scale 600", "is for the files of --data"),
        ("--gpus 0,1 --set learner.backend=chainer", 'need learner.backend = "torch"'),
        ("--gpus 0,0 --set learner.backend=torch", "names a GPU twice"),
        ("--gpus 0,-1 --set learner.backend=torch", "mixes GPUs and the CPU"),
        ("--gpus 0,1,2 --set learner.backend=torch", "make it a multiple of 3"),
    ],
)
def test_a_mistake_is_refused_before_any_step(tmp_path, games, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    teacher_file(tmp_path / "a.hcpe", games)
    with pytest.raises(KifumillError, match=message):
        invoke("train", "--dir", "run", "--steps", 1, *words.split(), settings=TINY)
    assert not list(tmp_path.glob("run/checkpoints/*"))
