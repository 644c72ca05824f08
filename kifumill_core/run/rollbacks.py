"""Going back to an earlier model, which is published again under the next number.

Workers follow the newest model, so they need no more. The new model's record names the one that it
restores, and has a lineage of its own. The learner looks for such records, and its checkpoints list
the lineages of those that it has followed. So one write orders a rollback, live or not.
"""

import os
from contextlib import suppress
from pathlib import Path

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import ModelRecord, model_record, restore_model

_LEFT_BEHIND = "before-{:06d}"


def roll_back(run: RunFolder, generation: int) -> int:
    """Make an earlier model the newest again, and keep all that came after. Gives its number."""
    restored = restore_model(run, generation)
    keep_checkpoints(run, restored)
    return restored


def left_behind(run: RunFolder, restored: int) -> Path:
    """Where the checkpoints from before the rollback that made model `restored` are kept."""
    return run.checkpoints / _LEFT_BEHIND.format(restored)


def keep_checkpoints(run: RunFolder, restored: int) -> None:
    """Link the learner's files into a folder that retention leaves alone. That copies nothing."""
    folder = left_behind(run, restored)
    for path in (*run.checkpoints.glob("*.npz"), *run.checkpoints.glob("challenger.onnx")):
        folder.mkdir(exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError):  # a live learner links and prunes too
            os.link(path, folder / path.name)


def checkpoints_at(run: RunFolder, step: int) -> list[Path]:
    """Those of this step, whether in use or left behind by a rollback."""
    name = run.checkpoint(step).name
    return [*run.checkpoints.glob(name), *run.checkpoints.glob(f"before-*/{name}")]


class Rollbacks:
    """A run's rollbacks, for one thread that asks again and again. It reads each record once."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._read_to = run, -1
        self._found: dict[int, ModelRecord] = {}

    def lineages(self, up_to: int | None = None) -> list[str]:
        """Of the rollbacks that the last `pending` saw, or of those up to a generation."""
        found = self._found.items()
        return [record.lineage for each, record in found if up_to is None or each <= up_to]

    def pending(self, followed: list[str]) -> int | None:
        """The model that the latest rollback made, unless its lineage is among `followed`."""
        for generation in self._run.generations():
            if generation > self._read_to:
                if (record := model_record(self._run, generation)).restores is not None:
                    self._found[generation] = record
                self._read_to = generation
        latest = max(self._found, default=None)
        return None if latest is None or self._found[latest].lineage in followed else latest
