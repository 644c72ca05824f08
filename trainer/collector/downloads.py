"""What workers pull from the collector: the assignment, and models.

A background thread calls `refresh`, which hashes a new model, while a responder's thread calls
`chunk`. A model is served from an open file, so a slow download outlives the file's deletion.
"""

import hashlib
import os
import threading
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from kifumill_core.run.folder import RunFolder
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment

_IDLE_SECONDS = 60.0
"""An old model is closed once no one has asked for it for this long."""


class NewestModel(NamedTuple):
    """The model that workers should play."""

    generation: int
    offer: wire.FileOffer


@dataclass
class _OpenModel:
    file: BinaryIO
    last_used: float


class OfferedFiles:
    """The files that a `Welcome` offers: `assignment`, and the `newest` model once there is one."""

    def __init__(self, run: RunFolder, assignment: Assignment) -> None:
        self._run = run
        self._assignment_file = wire.encode(assignment)
        self.assignment = wire.FileOffer.of(self._assignment_file)
        self.newest: NewestModel | None = None
        self._seen: tuple[int, int, int] | None = None
        self._models: dict[bytes, _OpenModel] = {}
        self._lock = threading.Lock()

    def refresh(self, now: float) -> None:
        """Take up the run's newest model, and let go of those that no one wants."""
        generation = max(self._run.generations(), default=None)
        if generation is not None:
            status = self._run.model(generation).stat()
            seen = generation, status.st_size, status.st_mtime_ns
            if seen != self._seen and 0 < status.st_size <= wire.MAX_DOWNLOAD_BYTES:
                self._offer(generation, now)
                self._seen = seen
        with self._lock:
            for digest, model in list(self._models.items()):
                is_newest = self.newest and digest == self.newest.offer.sha256
                if not is_newest and now - model.last_used > _IDLE_SECONDS:
                    self._models.pop(digest).file.close()

    def chunk(self, fetch: wire.Fetch, now: float) -> wire.Chunk:
        """The bytes that were asked for, or none if the file is no longer offered."""
        if fetch.sha256 == self.assignment.sha256:
            data = self._assignment_file[fetch.offset : fetch.offset + wire.CHUNK_BYTES]
        else:
            data = self._read_model(fetch, now)
        return wire.Chunk(fetch.sha256, fetch.offset, data)

    def close(self) -> None:
        with self._lock:
            while self._models:
                self._models.popitem()[1].file.close()

    def _offer(self, generation: int, now: float) -> None:
        file = self._run.model(generation).open("rb")
        offer = wire.FileOffer(hashlib.file_digest(file, "sha256").digest(), file.tell())
        with self._lock:
            if same := self._models.get(offer.sha256):
                same.file.close()
            self._models[offer.sha256] = _OpenModel(file, now)
            self.newest = NewestModel(generation, offer)

    def _read_model(self, fetch: wire.Fetch, now: float) -> bytes:
        with self._lock:
            model = self._models.get(fetch.sha256)
            if model is None:
                return b""
            model.last_used = now
            try:
                return os.pread(model.file.fileno(), wire.CHUNK_BYTES, fetch.offset)
            except OSError:  # on NFS, a deletion by another node ends even an open file
                return b""
