"""The learner as a whole: publishing, resuming, diverging, and faults."""

import errno
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.onnx.intake import check_model
from kifumill_core.network.weights import fold_norms
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import model_record, publish_model
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.system import files, memory
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildCrashError
from tests.learning import TINY, needs_chainer, run_with_games, tiny_config, wait_until
from trainer.backends.registry import open_backend
from trainer.backends.splitting import SplittingBackend
from trainer.learner import process as learner_process
from trainer.learner import saver
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.publisher import publishing_gap
from trainer.learner.rank import Rank
from trainer.learner.running import run_learner

pytestmark = [needs_chainer, pytest.mark.usefixtures("few_health_samples")]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Threads then draw the minibatches and save the checkpoints."""

    def open_as_on_a_gpu(*arguments):
        backend = open_backend(*arguments)
        backend.on_gpu = True
        return backend

    monkeypatch.setattr("trainer.learner.running.open_backend", open_as_on_a_gpu)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)


@pytest.fixture(params=["cpu", "gpu"])
def either_way(request):
    if request.param == "gpu":
        request.getfixturevalue("as_on_a_gpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(learner_process, "_REPORT_SECONDS", 0.02)
    monkeypatch.setattr("kifumill_core.system.pauses.RETRY_SECONDS", 0.02)
    return run_with_games(tmp_path / "run")


def train(run, steps, challenge=None, **changes):
    run_learner(run, tiny_config(**changes), -1, threading.Event(), steps, challenge)
    return read_learner_report(run)


@contextmanager
def live_learner(run, match=None, **changes):
    stop = threading.Event()

    def reaches(condition):
        def met():
            assert not learning.done(), learning.result()
            report = read_learner_report(run)
            return report is not None and condition(report)

        wait_until(met)

    with ThreadPoolExecutor(1) as thread:
        learning = thread.submit(run_learner, run, tiny_config(**changes), -1, stop, None, match)
        try:
            yield reaches
        finally:
            stop.set()
        learning.result()


@pytest.mark.slow
def test_train_publishes_on_schedule_and_at_the_end_and_resumes(run, either_way):
    report = train(run, 12)
    assert (report.step, report.samples, report.state) == (12, 192, "stopped")
    assert run.generations() == [0, 1, 2, 3]
    with (run.path / "history/learner.jsonl").open("ab") as history:
        history.write(b'{"format":1,"ti')
    resumed = train(run, 3, keep_models=2, keep_checkpoints=1)
    assert (resumed.step, resumed.first_training) == (15, report.first_training)
    assert run.generations() == [0, 3, 4]
    assert len(list(run.checkpoints.iterdir())) == 1
    history = [(entry.generation, entry.step) for entry in read_learner_history(run)]
    assert history == [(1, 5), (2, 10), (3, 12), (4, 15)]
    checkpoint = load_checkpoint(run)
    assert run.model(4).read_bytes() == to_onnx(fold_norms(checkpoint.averages))
    assert not np.array_equal(checkpoint.averages["stem/W"], checkpoint.weights["stem/W"])


def test_models_come_often_at_first_and_at_a_bounded_gap_later():
    settings = LearnerSettings(publish_steps=100, max_publish_steps=1000)
    assert [publishing_gap(settings, step) for step in (0, 400, 2000, 10**8)] == [
        100,
        100,
        400,
        1000,
    ]


@pytest.mark.slow
def test_a_live_learner_trains_only_as_games_arrive_and_publishes_when_stopped(run):
    changes = {"held_out": 0, "samples_per_position": 0.5, "publish_steps": 8}
    with live_learner(run, **changes) as reaches:
        reaches(lambda report: report.state == "waiting" and report.step == 360 // 32)
        run_with_games(run.path, [20, 21])
        reaches(lambda report: report.state == "waiting" and report.step == 420 // 32)
        with pytest.raises(KifumillError, match="another learner"):
            train(run, 1)
    assert (load_checkpoint(run).progress.step, run.generations()) == (13, [0, 1, 2])
    assert [entry.step for entry in read_learner_history(run)] == [8, 13]
    with live_learner(run, **changes) as reaches:
        reaches(lambda report: report.state == "waiting" and report.window == 420)
    assert read_learner_report(run).step == 13


@pytest.mark.slow
def test_an_idle_learner_still_saves_on_time(run):
    changes = {"held_out": 0, "samples_per_position": 0.1, "checkpoint_seconds": 1.5}
    with live_learner(run, **changes) as reaches:
        reaches(lambda _: load_checkpoint(run) is not None)
        assert run.generations() == [0]


def test_another_network_size_is_refused_with_the_fix(run):
    train(run, 1)
    config = msgspec.structs.replace(tiny_config(), network=NetworkSettings(blocks=3))
    with pytest.raises(KifumillError, match=r"network\.blocks = 1 and network\.channels = 8"):
        run_learner(run, config, -1, threading.Event(), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "poison"), [("stem/W", np.nan), ("pooled/variance", np.inf), ("policy/W", 1000.0)]
)
def test_diverged_weights_are_neither_published_nor_saved(
    run, either_way, monkeypatch, part, poison
):
    train(run, 5)
    step, steps = SplittingBackend.step, []

    def poisoned_step(training, minibatch, rate):
        losses = step(training, minibatch, rate)
        steps.extend([rate] * (rate > 0))  # the trial step has no rate
        if len(steps) == 5:
            tensor = training._training._network._tensors[part]
            getattr(tensor, "array", tensor)[:] *= poison
        return losses

    monkeypatch.setattr(SplittingBackend, "step", poisoned_step)
    report = train(run, 10)
    assert (report.step, report.divergences, run.generations()) == (10, 1, [0, 1, 2])
    assert steps[5] == pytest.approx(steps[0] / 4)
    for weights in (from_onnx(run.model(2).read_bytes()), load_checkpoint(run).weights):
        assert all(abs(array).max() < 10 for array in weights.values())


@pytest.mark.slow
def test_train_fails_if_it_ends_diverged_and_recovers_if_given_time(run):
    with pytest.raises(KifumillError, match=r"diverged .* lower learner\.learning_rate"):
        train(run, 5, learning_rate=100)
    assert (run.generations(), load_checkpoint(run)) == ([0], None)
    with live_learner(run, learning_rate=100, samples_per_position=100) as reaches:
        reaches(lambda _: len(run.generations()) > 1)
    assert read_learner_report(run).divergences > 2


@pytest.mark.slow
def test_a_full_disk_pauses_the_learner_until_there_is_space(run, either_way, monkeypatch):
    full, fsync = threading.Event(), files.os.fsync

    def failing_fsync(descriptor):
        if full.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    train(run, 1)
    monkeypatch.setattr(files.os, "fsync", failing_fsync)
    full.set()
    for space_returns in (False, True):
        with live_learner(run) as reaches:
            reaches(lambda report: report.state == "paused" and "disk is full" in report.message)
            assert (run.generations(), load_checkpoint(run).progress.step) == ([0, 1], 1)
            if space_returns:
                full.clear()
                reaches(lambda report: len(run.generations()) > 2 and not report.message)


@pytest.mark.slow
def test_beside_a_gpu_training_goes_on_during_a_save_and_back_if_its_model_fails(
    run, as_on_a_gpu, monkeypatch
):
    verdicts, try_model = [False, True], saver.try_model

    def slow_trial(model, beside_work):
        if verdicts and verdicts.pop(0):
            wait_until(lambda: read_learner_report(run).step >= 15)
            raise KifumillError("it gives NaN")
        try_model(model, beside_work)

    monkeypatch.setattr(saver, "try_model", slow_trial)
    monkeypatch.setattr("trainer.learner.loop.spell_steps", lambda *_: 1)
    monkeypatch.setattr("trainer.learner.loop.publishing_gap", lambda _, at: 6 if at > 5 else 5)
    report = train(run, 21)
    assert report.divergences == 1 and 10 <= report.step <= 11
    assert [entry.step for entry in read_learner_history(run)][:2] == [5, 10]
    assert load_checkpoint(run).progress.divergences == 1


@pytest.mark.slow
def test_a_users_model_stays_until_it_is_beaten(run):
    theirs, scores, matches = random_model(TINY, 7), [0.2, 0.55, 0.6], []
    publish_model(run, theirs, "user")

    def challenge(ours, opponent):
        matches.append((ours, opponent))
        return scores.pop(0)

    for generations in ([0], [0], [0, 1], [0, 1, 2]):
        train(run, 2, challenge, publish_steps=100)
        assert run.generations() == generations
    assert [opponent for _, opponent in matches] == [theirs] * 3
    assert run.model(1).read_bytes() == matches[-1][0]
    assert model_record(run, 1).origin == "learner"


@pytest.mark.slow
def test_training_goes_on_during_a_match_and_its_winner_is_published(run):
    publish_model(run, random_model(TINY, 7), "user")
    may_end, played = threading.Event(), []

    def slow_match(ours, _):
        played.append(ours)
        assert may_end.wait(120)
        return 1.0

    with live_learner(run, slow_match, held_out=0, samples_per_position=1) as reaches:
        try:
            reaches(lambda report: report.state == "waiting" and report.step == 360 // 16)
            assert (len(played), run.generations()) == (1, [0])
        finally:
            may_end.set()
        reaches(lambda _: bool(read_learner_history(run)))
    assert run.model(1).read_bytes() == played[0]
    assert [(entry.generation, entry.step) for entry in read_learner_history(run)] == [
        (1, 5),
        (2, 22),
    ]  # the second at the stop


@pytest.mark.slow
def test_a_train_that_is_stopped_publishes_its_last_steps(run, either_way, monkeypatch):
    stop, train_spell = threading.Event(), Rank.train
    monkeypatch.setattr(Rank, "train", lambda *arguments: stop.set() or train_spell(*arguments))
    run_learner(run, tiny_config(), -1, stop, 1000)
    assert [(entry.generation, entry.step) for entry in read_learner_history(run)] == [(1, 1)]
    assert run.model(1).read_bytes() == to_onnx(fold_norms(load_checkpoint(run).averages))


@pytest.mark.slow
def test_a_new_network_must_beat_the_runs_model(run):
    train(run, 2)
    shutil.rmtree(run.checkpoints)
    config = msgspec.structs.replace(tiny_config(), network=NetworkSettings(blocks=2, channels=8))
    run_learner(run, config, -1, threading.Event(), 2, lambda ours, theirs: 0.0)
    assert (run.generations(), run.saved_step()) == ([0, 1], 2)
    check_model((run.checkpoints / "challenger.onnx").read_bytes())


@pytest.mark.slow
def test_no_memory_to_try_a_model_is_no_divergence_and_costs_no_steps(run, monkeypatch):
    def killed(model, beside_work):
        raise ChildCrashError("Killed")

    monkeypatch.setattr(saver, "try_model", killed)
    with pytest.raises(KifumillError, match=r"step 2 is saved, but .* too little memory"):
        train(run, 2)
    assert (run.saved_step(), read_learner_report(run).divergences) == (2, 0)


@pytest.mark.slow
def test_kill_9_at_any_moment_leaves_whole_files_and_the_same_command_goes_on(run):
    settings = ["network.blocks=1", "network.channels=8", "learner.batch_size=64"]
    settings += ["learner.publish_steps=1", "learner.max_publish_steps=1", "learner.keep_models=0"]
    command = [sys.executable, "-m", "kifumill", "train", "--dir", run.path]
    command += [f"--set={setting}" for setting in settings]
    rng, step = random.Random(0), 0
    for _ in range(2):
        models = len(run.generations())
        with subprocess.Popen([*command, "--steps=2000"], stderr=subprocess.DEVNULL) as learner:
            try:
                while len(run.generations()) < models + 3 and learner.poll() is None:
                    time.sleep(0.02)
                time.sleep(rng.uniform(0, 0.2))
            finally:
                learner.kill()
        assert learner.returncode == -9
        assert step < (step := load_checkpoint(run).progress.step)
        check_model((run.models / "latest.onnx").read_bytes())
    output = subprocess.check_output([*command, "--steps=2"], text=True)
    assert output.startswith(f"step {step + 2},")
    assert run.generations() == list(range(step + 3))
    assert not [*run.path.glob("*/.*.tmp"), *run.checkpoints.glob("*.damaged")]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["checkpoints", "models", "status", "history"])
def test_train_goes_on_after_a_folder_was_moved_away(run, tmp_path, folder):
    train(run, 5)
    shutil.move(run.path / folder, tmp_path / "away")
    report = train(run, 3, learning_rate=0.002)
    assert report.step == run.saved_step() == 8
    assert load_config(run.config).learner.learning_rate == 0.002


def test_only_a_live_learner_needs_room_for_the_whole_window(run, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: memory.Limit(2**28, "this machine"))
    assert train(run, 1, max_window=10**6).step == 1
    with pytest.raises(KifumillError, match=r"lower learner\.max_window"):
        train(run, None, max_window=10**6)
