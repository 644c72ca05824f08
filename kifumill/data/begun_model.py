"""Which file `--model` stands for, in a job that goes on while its run publishes newer models."""

import logging
import os
from pathlib import Path
from typing import Protocol

from kifumill.data.stamps import shown
from kifumill_core.run.models import find_model

log = logging.getLogger(__name__)


class Begun(Protocol):
    """What a job has stored of its model."""

    model_given: bytes
    """The full path of `--model`."""
    model_file: bytes
    """The file that it stood for."""


def choose_model(model: Path, earlier: Begun | None) -> Path:
    """A run folder stands for the model that the job began with, and otherwise for its latest."""
    latest = find_model(model).resolve()
    if earlier and earlier.model_given == os.fsencode(model.resolve()):
        first = Path(os.fsdecode(earlier.model_file))
        if first != latest and first.exists():
            log.info("going on with %s, which this job began with", shown(first))
            return first
    return latest
