"""RUN/history/learner.jsonl: one line for each model that the learner has published."""

import os

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.learner import Accuracy, Losses
from kifumill_core.system.versioned_json import read_stored_lines

HISTORY_FORMAT = 1
_PATH = "history/learner.jsonl"


class PublishedModel(msgspec.Struct, frozen=True, kw_only=True):
    """The learner's state when it published a model."""

    format: int = HISTORY_FORMAT
    time: float
    """Unix time."""
    generation: int
    step: int
    samples: int
    positions: int
    """In the run, as far as the learner had read."""
    learning_rate: float
    training: Losses | None
    held_out: Losses | None
    first_held_out: Losses | None
    """Of the network that the learner started from, on the same positions as `held_out`."""
    held_out_positions: int = 0
    """Behind `held_out`. 0 if that is not known."""
    test: Accuracy | None = None
    """On `learner.test_file`."""


def append_learner_history(run: RunFolder, entry: PublishedModel) -> None:
    """Add one line."""
    path = run.path / _PATH
    path.parent.mkdir(exist_ok=True)
    with path.open("ab+") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.write(b"\n")  # after a line that a full disk cut short
        file.write(msgspec.json.encode(entry) + b"\n")


def read_learner_history(run: RunFolder, last_bytes: int | None = None) -> list[PublishedModel]:
    """Oldest first, each generation once. With `last_bytes`, only the file's end is read."""
    entries: dict[int, PublishedModel] = {}
    for entry in read_stored_lines(run.path / _PATH, PublishedModel, HISTORY_FORMAT, last_bytes):
        entries.setdefault(entry.generation, entry)
    return list(entries.values())
