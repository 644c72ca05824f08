"""The disk cache of TensorRT engines, shared by all of a user's workers.

ONNX Runtime names an engine by its graph and not by its weights, so it would serve one model's
engine for the next. Here each model has a folder of its own, which appears whole or not at all.
A worker holds a shared lock while it loads from a folder, and an exclusive one to build or delete
it. Locks are shared out by name among files that are never deleted.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kifumill_core.system.files import sync_folder, try_lock, wait_for_lock, write_atomic


class EngineCache:
    """TensorRT's engines on disk, bounded in size and shared by processes."""

    def __init__(self, root: Path, limit_bytes: int, toolchain: str) -> None:
        """`toolchain` names all that an engine depends on but the model: GPU, versions, options."""
        self._entries, self._locks = root / "engines", root / "locks"
        self._limit, self._toolchain = limit_bytes, toolchain.encode()
        self._timings = root / "timings" / hashlib.sha256(self._toolchain).hexdigest()[:20]
        for folder in (self._entries, self._locks, self._timings):
            folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def engine(self, model: bytes, build: Callable[[Path], None]) -> Iterator[Path]:
        """The model's folder, safe until the block ends. One worker fills it with `build`."""
        digest = hashlib.sha256(self._toolchain)
        digest.update(model)
        folder = self._entries / digest.hexdigest()[:32]
        try:
            with self._lock_built(folder, build):
                folder.touch()
                yield folder
        except Exception:
            self._remove(folder)  # in case it is the engine that is bad
            raise
        self._evict()

    def _lock_built(self, folder: Path, build: Callable[[Path], None]) -> BinaryIO:
        """A shared lock on the folder, built first if it is missing.

        The exclusive lock is only tried and never waited for, so that all who waited for a build
        can then load it at the same time.
        """
        while True:
            reader = wait_for_lock(self._lock_path(folder), shared=True)
            if folder.is_dir():
                return reader
            reader.close()
            if writer := try_lock(self._lock_path(folder)):
                with writer:
                    if not folder.is_dir():
                        self._build(folder, build)
            else:
                time.sleep(0.05)

    def _build(self, folder: Path, build: Callable[[Path], None]) -> None:
        """TensorRT's timings of its kernels carry over, and make the next build much shorter."""
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            for timings in self._timings.glob("*.timing"):
                shutil.copy(timings, draft)
            build(draft)
            for timings in draft.glob("*.timing"):
                write_atomic(self._timings / timings.name, timings.read_bytes())
                timings.unlink()
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            sync_folder(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _evict(self) -> None:
        """Keep the most recently used folders that fit. A killed build's draft ages out too."""
        found = []
        for folder in self._entries.iterdir():
            with suppress(FileNotFoundError):  # another worker is evicting
                size = sum(path.stat().st_size for path in folder.iterdir())
                found.append((folder.stat().st_mtime_ns, size, folder))
        total = 0
        for _, size, folder in sorted(found, reverse=True):
            total += size
            if total > self._limit:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        """Unless a worker is using it."""
        if writer := try_lock(self._lock_path(folder)):
            with writer:
                shutil.rmtree(folder, ignore_errors=True)

    def _lock_path(self, folder: Path) -> Path:
        return self._locks / folder.name[:2]
