"""A shuffle's work folder, `.OUT.shuffle`, and the record by which a killed shuffle goes on.

The folder holds the buckets and the unfinished pieces. They are only ever appended to, and
`state.json` gives their lengths at the last save, so a restart cuts them back to those.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from kifumill_core.system.files import sync_folder
from kifumill_core.system.versioned_json import read_stored, write_stored

STATE_FORMAT = 1


class State(msgspec.Struct):
    """How far a shuffle has come, so that the same command can go on with it."""

    format: int
    job: str
    """A hash of the options, and of the inputs' names, sizes and times."""
    seed: int
    bucket_entries: list[int]
    piece_records: list[int]
    fates: list[int]
    """Records so far by what became of them. See `kernels.KEPT`."""
    records_read: int = 0
    buckets_done: int = 0
    origins: str = ""
    """A hash of the inputs' `Origin`s, which tell a file from another of equal size and time."""


class WorkFolder:
    """The hidden folder beside the output, which holds an unfinished shuffle."""

    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f".{out.name}.shuffle")

    def bucket(self, number: int) -> Path:
        return self.path / f"bucket-{number}"

    def piece(self, number: int) -> Path:
        return self.path / f"piece-{number}"

    def saved(self) -> State | None:
        return read_stored(self.path / "state.json", State, STATE_FORMAT)

    def save(self, state: State, written: Iterable[Path]) -> None:
        """`written` are the files that have grown since the last save."""
        for path in written:
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sync_folder(self.path)
        write_stored(self.path / "state.json", state)

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.path.glob("*"))

    def remove(self) -> None:
        if self.path.exists():
            (self.path / "state.json").unlink(missing_ok=True)
            shutil.rmtree(self.path)


def cut_back(path: Path, size: int) -> bool:
    """Make a file as long as it was at the last save. False if part of that is gone."""
    with path.open("ab") as file:
        return file.tell() >= size and file.truncate(size) == size
