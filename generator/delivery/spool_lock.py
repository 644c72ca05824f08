"""A worker's hold on its spool, whose folder may be hidden, deleted or replaced under it."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_at, try_lock

REBUILD_SECONDS = 15.0
"""A spool that has been gone for this long is not about to be mounted or copied back."""


class SpoolBusyError(KifumillError):
    """Another worker holds the spool's lock."""


def unused_folders(root: Path) -> Iterator[Path]:
    """The numbered spool folders under `root` that do not exist yet, without end."""
    return (each for number in count() if not (each := root / f"spool-{number:03d}").exists())


class SpoolLock:
    """Creates `folder` if need be, and locks it. Raises `SpoolBusyError` if it is held."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise KifumillError(f"{folder} is a file: give a folder for the spool")
        self.folder = folder
        self.root: Path | None = None
        """Where to begin another spool, if another worker takes this one."""
        self._file: BinaryIO | None = None
        self._away_since: float | None = None
        marker = folder.parent.parent / "run.json"
        self._run_marker = marker if marker.exists() else None
        self._make()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # its mount may be gone
                file.close()

    def is_in_place(self) -> bool:
        """Whether the path still leads to the folder that we locked."""
        return (file := self._file) is not None and is_at(file, self.folder / "lock")

    def is_deleted(self) -> bool:
        """Whether the folder that we locked is gone for good, and not only hidden."""
        try:
            return self._file is not None and os.fstat(self._file.fileno()).st_nlink == 0
        except OSError:  # NFS says the same of a lost mount and of another node's deletion
            return False

    def regain(self, hurry: bool = False) -> None:
        """Hold the lock of whichever spool lies at our path now. Raises why that cannot be yet."""
        if not self.is_in_place():
            self._away_since = self._away_since or time.monotonic()
            self._reopen(hurry or time.monotonic() - self._away_since >= REBUILD_SECONDS)
        self._away_since = None

    def _reopen(self, has_waited: bool) -> None:
        if (self.folder / "spool.json").exists():
            try:
                return self._take()
            except SpoolBusyError:
                if not (has_waited and self.root):
                    raise
                self.folder = next(unused_folders(self.root))
        if not (has_waited and self._may_rebuild()):
            raise KifumillError(f"the spool {self.folder} is not there: mount or restore it")
        return self._make()

    def _make(self) -> None:
        """In a run folder a spool is as open as the run. Elsewhere it is this user's alone."""
        self.folder.mkdir(0o777 if self._run_marker else 0o700, parents=True, exist_ok=True)
        self._take()

    def _may_rebuild(self) -> bool:
        """Never under a lost mount, and never in the way of a run folder that is being restored."""
        if self._run_marker and not self._run_marker.exists():
            return False
        folder = self.folder.absolute()
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        return nearest.stat().st_dev == self._device

    def _take(self) -> None:
        self.close()  # after a remount, this is the same lock under another device number
        if (file := try_lock(self.folder / "lock")) is None:
            raise SpoolBusyError(
                f"another worker is using the spool {self.folder}: give each its own"
            )
        self._file, self._device = file, os.fstat(file.fileno()).st_dev
