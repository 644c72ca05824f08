"""RUN/history/data.json: the files of `train --data`, which the next `train` goes on with."""

import logging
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

DATA_FORMAT = 1

log = logging.getLogger(__name__)


class TrainingFiles(NamedTuple):
    """What a `train` learns from. With no paths, that is the run's games."""

    paths: list[str]
    """Absolute."""
    score_scale: float | None = None
    """As `--score-scale` gave it. With None, each file has its own."""


class _Record(msgspec.Struct, frozen=True):
    format: int
    paths: list[str]
    score_scale: float | None
    in_use: bool = True
    """False once a learner has turned to the run's games."""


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
    if record is None or (has_games and not (resumes and record.in_use)):
        if scale is not None:
            raise KifumillError("--score-scale is for the files of --data: leave it out")
        return TrainingFiles([])
    if gone := [path for path in record.paths if not Path(path).exists()]:
        raise KifumillError(
            f"{run.path} learns from {gone[0]}, which is not there: put it back, "
            "or name all the files with --data"
        )
    return TrainingFiles(record.paths, record.score_scale if scale is None else scale)


@contextmanager
def trying_files(run: RunFolder, files: TrainingFiles) -> Iterator[None]:
    """Make these the run's own. That is undone if the body fails before it has saved a step."""
    if is_locked(run.learner_lock):
        raise KifumillError(f"another learner is working on {run.path}: stop it first")
    before, step = _read(run), run.saved_step()
    if files.paths:
        _write(run, _Record(DATA_FORMAT, list(map(as_text, files.paths)), files.score_scale))
    elif before and before.in_use:
        _write(run, msgspec.structs.replace(before, in_use=False))
    try:
        yield
    except Exception:
        if run.saved_step() == step and _read(run) != before:
            _write(run, before)
        raise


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
