"""`train` remembers its files."""

import errno
import shutil
from pathlib import Path

import pytest

from kifumill_core.run import training_files
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.training_files import (
    FITTED_SCALE,
    Data,
    Goal,
    TrainingFiles,
    choose_files,
    read_job,
    trying_files,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from tests.delivery import SAMPLES

GAMES = TrainingFiles([])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(name).touch()
    return RunFolder.create(tmp_path / "run")


def train(run, names="", scale=None, resumes=True, has_games=True):
    files = choose_files(run, list(map(Path, names)), scale, resumes, has_games)
    with trying_files(run, files):
        return files


def test_the_files_and_their_scale_stay_until_others_are_named(run, tmp_path, monkeypatch):
    first = train(run, "a", 500)
    with monkeypatch.context() as patch:
        patch.chdir(run.path)
        assert train(run) == first == ([str(tmp_path / "a")], 500)
    assert train(run, "ab").score_scale == 500
    assert train(run, scale=400) == train(run) and train(run).score_scale == 400
    assert train(run, "c").score_scale is None


def test_a_config_or_a_live_learner_turns_to_the_games_if_there_are_any(run):
    first = train(run, "a")
    assert train(run, resumes=False, has_games=False) == first
    assert train(run, resumes=False) == train(run) == GAMES
    assert train(run, has_games=False) == first


def test_files_that_were_refused_do_not_become_the_runs(run):
    first = train(run, "a")
    with pytest.raises(KifumillError), trying_files(run, TrainingFiles(["/typo"])):
        raise KifumillError("no such file")
    with try_lock(run.learner_lock), pytest.raises(KifumillError, match="another learner"):
        train(run, "b")
    assert train(run) == first


def test_the_stored_sample_opens_and_a_file_that_is_gone_is_named(run, monkeypatch):
    (run.path / "history").mkdir()
    shutil.copy(SAMPLES / "training-files-1.json", run.path / "history/data.json")
    with pytest.raises(KifumillError, match=r"/data/a.psv, which is not there"):
        train(run)
    monkeypatch.setattr(Path, "exists", lambda _: True)
    assert choose_files(run, [], None, True, True) == (["/data/a.psv", "/data/b.hcpe3"], 600)


def test_the_stored_job_of_epochs_opens_and_a_live_learner_ends_it(run, monkeypatch):
    (run.path / "history").mkdir()
    shutil.copy(SAMPLES / "training-files-2.json", run.training_files)
    goal, schedule = read_job(run)
    assert goal == Goal(Data("0123456789abcdef"), 3) and schedule.warm_step == 50
    assert (schedule.epochs_done(2140), schedule.steps_left(2140, 32)) == (1.5, 47)
    with trying_files(run, GAMES):
        assert read_job(run) == (None, None)
    monkeypatch.setattr(Path, "exists", lambda _: True)
    assert choose_files(run, [], None, True, False) == (["/data/a.psv"], FITTED_SCALE)


def test_epochs_that_cannot_be_recorded_are_refused(run, monkeypatch):
    def write_to_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(training_files, "write_stored", write_to_a_full_disk)
    with pytest.raises(KifumillError, match="is full"), trying_files(run, GAMES, Goal(Data(), 1)):
        pytest.fail("it would train without end")
