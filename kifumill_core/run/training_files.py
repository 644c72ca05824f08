"""RUN/history/data.json: the files and the epochs of `train`, which the next one goes on with."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.files import is_locked
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored, write_stored

DATA_FORMAT = 2
FITTED_SCALE = 0.0
"""In place of a score scale: each file gets the one that fits its results."""

log = logging.getLogger(__name__)


class TrainingFiles(NamedTuple):
    """What a `train` learns from. With no paths, that is the run's games."""

    paths: list[str]
    """Absolute."""
    score_scale: float | None = None
    """As `--score-scale` gave it, or `FITTED_SCALE`. With None, each file has its own."""


class Data(msgspec.Struct, frozen=True):
    """Tells one body of training data from another, wherever it lies."""

    files: str = ""
    """A digest of the files' contents. Empty for the run's games."""
    games: int = 0
    """How many the run has stored, if they are the data."""


class Goal(msgspec.Struct, frozen=True):
    """What the latest `train` was asked for."""

    data: Data
    epochs: float | None
    """None if it was given only steps."""


class Schedule(msgspec.Struct, frozen=True):
    """A job of epochs. Samples and steps are the learner's counts over the whole run."""

    epochs: float
    data: Data
    epoch_samples: int
    """The training samples in the data, which leaves out those that are held out."""
    first_sample: int
    first_step: int
    """Where the job began. The usual learning rate of this step is the one that anneals."""
    warm_step: int
    """Where the rate last began to climb: the first step, or where the epochs were raised."""

    def epochs_done(self, samples: int) -> float:
        return (samples - self.first_sample) / self.epoch_samples

    def steps_left(self, samples: int, batch_size: int) -> int:
        """The last minibatch is a whole one, so it may reach past the end."""
        end = self.first_sample + max(1, round(self.epochs * self.epoch_samples))
        return max(0, math.ceil((end - samples) / batch_size))

    def is_done(self, samples: int) -> bool:
        return self.steps_left(samples, 1) == 0


class _Record(msgspec.Struct, frozen=True):
    format: int
    paths: list[str]
    score_scale: float | None
    in_use: bool = True
    """False once a learner has turned to the run's games."""
    goal: Goal | None = None
    """From format 2. None if no epochs are asked for or planned."""
    schedule: Schedule | None = None
    """From format 2. The learner writes it, once it has counted the samples."""


def choose_files(
    run: RunFolder, given: Sequence[Path], scale: float | None, resumes: bool, has_games: bool
) -> TrainingFiles:
    """The `given` files, or else the run's own if this start `resumes` or has nothing else."""
    record = _read(run)
    if given:
        paths = [os.fspath(path.absolute()) for path in given]
        if record and resumes and scale is None and _real(paths) & _real(record.paths):
            scale = record.score_scale  # a file that stays must mean what it meant
        return TrainingFiles(paths, scale)
    if record is None or not record.paths or (has_games and not (resumes and record.in_use)):
        refuse_scale(scale)
        return TrainingFiles([])
    if gone := [path for path in record.paths if not Path(path).exists()]:
        raise KifumillError(
            f"{run.path} learns from {gone[0]}, which is not there: put it back, "
            "or name all the files with --data"
        )
    return TrainingFiles(record.paths, record.score_scale if scale is None else scale)


def refuse_scale(scale: float | None) -> None:
    """Raise if one is given, for a `train` that has no files."""
    if scale is not None:
        option = "--fit-scale" if scale == FITTED_SCALE else "--score-scale"
        raise KifumillError(f"{option} is for the files of --data: leave it out")


def read_job(run: RunFolder) -> tuple[Goal | None, Schedule | None]:
    """What the latest `train` asked for, and the latest schedule, which may be an earlier one's."""
    record = _read(run)
    return (record.goal, record.schedule) if record else (None, None)


def keep_schedule(run: RunFolder, schedule: Schedule | None) -> None:
    """For the learner that has planned it, within `trying_files`."""
    record = _read(run)
    assert record
    write_stored(run.training_files, msgspec.structs.replace(record, schedule=schedule))


@contextmanager
def trying_files(run: RunFolder, files: TrainingFiles, goal: Goal | None = None) -> Iterator[None]:
    """Make these the run's own. That is undone if the body fails before it has saved a step.

    Without a `goal`, the run's job of epochs ends.
    """
    if is_locked(run.learner_lock):
        raise KifumillError(f"another learner is working on {run.path}: stop it first")
    before, step = _read(run), run.saved_step()
    if (record := _record_of(files, goal, before)) != before:
        _write(run, record)
    if read_job(run)[0] != goal:  # the learner would follow another goal
        raise KifumillError(f"the disk of {run.path} is full: free some space, and start again")
    try:
        yield
    except Exception:
        if run.saved_step() == step and _read(run) != before:
            _write(run, before)
        raise


def _record_of(files: TrainingFiles, goal: Goal | None, before: _Record | None) -> _Record | None:
    """A learner that turns to the games leaves the run's files in the record, out of use."""
    if not (files.paths or goal or before):
        return None
    in_use, schedule = bool(files.paths), before.schedule if before and goal else None
    if before and not in_use:
        files = TrainingFiles(before.paths, before.score_scale)
    paths = list(map(as_text, files.paths))
    return _Record(DATA_FORMAT, paths, files.score_scale, in_use, goal, schedule)


def _real(paths: list[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}


def _read(run: RunFolder) -> _Record | None:
    return read_stored(run.training_files, _Record, DATA_FORMAT, "delete it, and give --data again")


def _write(run: RunFolder, record: _Record | None) -> None:
    if record is None:
        run.training_files.unlink(missing_ok=True)
        return
    try:
        run.training_files.parent.mkdir(exist_ok=True)
        write_stored(run.training_files, record)
    except OSError as error:
        if not is_disk_full(error):
            raise
        log.warning("the disk is full, so what this start learns from is not recorded")
