"""Which file each `--model` stands for. A job keeps its model though the run publishes another.

Parts find the choice in their plan. A job without parts notes it in DIR/.relabel/.models-DIGEST,
for as long as it is unfinished.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kifumill.data.relabel.parts import ModelChoice, read_plan
from kifumill.data.stamps import shown
from kifumill_core.formats.teacher.scale_marks import STATE_FOLDER
from kifumill_core.run.models import find_model
from kifumill_core.system.versioned_json import read_stored, write_stored

NOTE_FORMAT = 1

log = logging.getLogger(__name__)


class ModelNote(msgspec.Struct):
    """The models that an unfinished job began with."""

    format: int
    choices: list[ModelChoice]


def note_path(out: Path, files: Sequence[Path]) -> Path:
    """For the job that has these arguments."""
    names = b"\0".join(sorted(os.fsencode(path.resolve()) for path in files))
    return out / STATE_FOLDER / f".models-{hashlib.sha256(names).hexdigest()[:16]}"


def choose_models(models: Sequence[Path], out: Path, note: Path) -> list[ModelChoice]:
    """A run folder stands for the model that the job began with, and otherwise for its latest."""
    earlier = read_plan(out) or read_stored(note, ModelNote, NOTE_FORMAT)
    begun = (
        {each.given: Path(os.fsdecode(each.file)) for each in earlier.choices} if earlier else {}
    )
    choices = []
    for path in models:
        given, file = os.fsencode(path.resolve()), find_model(path).resolve()
        if (first := begun.get(given, file)) != file and first.exists():
            log.info("going on with %s, which this job began with", shown(file := first))
        choices.append(ModelChoice(given, os.fsencode(file)))
    return choices


def note_models(note: Path, choices: Sequence[ModelChoice]) -> None:
    """Only a run folder needs it."""
    if any(choice.given != choice.file for choice in choices):
        write_stored(note, ModelNote(NOTE_FORMAT, list(choices)))
