"""The hidden folder beside an output, from which a killed conversion or shuffle goes on.

Its files are only ever appended to, and `state.json` gives their lengths at the last save, so a
restart cuts them back to those.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import msgspec

from kifumill.data.output import sole_writer
from kifumill.data.stamps import shown
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.files import sync_folder
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.versioned_json import write_stored

SAVE_SECONDS = 30.0

Save = Callable[[Iterable[Path]], None]
"""Saves a job's state, after these files, which have grown since the last save."""
ProgressBar = Callable[[str], AbstractContextManager[OnProgress]]
"""Opens the bar of one pass, given its title."""


def no_bar(title: str) -> AbstractContextManager[OnProgress]:
    """For a caller that shows no progress."""
    return nullcontext(no_progress)


class WorkFolder:
    """`.OUT.shuffle` or `.OUT.convert`, by the `command`."""

    def __init__(self, out: Path, command: str) -> None:
        self._out, self.path = out, out.with_name(f".{out.name}.{command}")
        self.state_path = self.path / "state.json"

    @contextmanager
    def claimed(self, locked: Path) -> Iterator[None]:
        """Be the sole writer of `locked`. A refusal leaves the folder only if work is saved."""
        with sole_writer(locked):
            try:
                yield
            except OSError as error:
                if not is_disk_full(error):
                    raise
                raise KifumillError(
                    f"the disk of {shown(self._out)} is full: make room, and the same command "
                    "goes on"
                ) from None
            except KifumillError:
                if not self.state_path.exists():
                    self.remove()
                raise

    def piece(self, number: int) -> Path:
        """The draft of one of the output's files."""
        return self.path / f"piece-{number}"

    def save(self, state: msgspec.Struct, written: Iterable[Path]) -> None:
        """`written` are the files that have grown since the last save."""
        for path in written:
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sync_folder(self.path)
        write_stored(self.state_path, state)

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.path.glob("*"))

    def remove(self) -> None:
        if self.path.exists():
            self.state_path.unlink(missing_ok=True)
            shutil.rmtree(self.path)


def cut_back(sizes: Mapping[Path, int]) -> bool:
    """Make the files as long as they were at the last save. False if part of that is gone."""
    for path, size in sizes.items():
        with path.open("ab") as file:
            if file.tell() < size:
                return False
            file.truncate(size)
    return True
