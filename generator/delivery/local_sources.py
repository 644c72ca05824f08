"""Downloads without the network: from the run folder, or from a cache that a node's workers share.

One worker of a node takes a file's lock and downloads it, and the others wait for the copy. All
that touches a disk runs on the executor, which must have one thread. Every file is checked against
the trainer's hash, so a damaged or missing one costs only a download.
"""

import enum
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.files import (
    is_ours,
    make_private_folder,
    remove_drafts,
    try_lock,
    write_atomic,
)
from kifumill_core.transport import wire

log = logging.getLogger(__name__)

_KEPT_FILES = 4


class Turn(enum.Enum):
    """What to do about a file that is not on this node."""

    WAIT = "another worker of this node is downloading it"
    DOWNLOAD = "it is ours to download"


class LocalSources:
    """`folder` is the run's, if the worker has it. `on_answer` is called when a `look` is done."""

    def __init__(
        self,
        folder: Path | None,
        settings: DeliverySettings,
        executor: Executor,
        on_answer: Callable[[], None] = lambda: None,
    ) -> None:
        self._run = RunFolder(folder, "") if folder else None
        self._cache = settings.model_cache
        self._patience = settings.silence_seconds
        self._executor, self._on_answer = executor, on_answer
        self._lock: BinaryIO | None = None
        self._sign_of_life: tuple[bytes, int] | None = None
        self._seen_at = 0.0
        self._has_complained = False

    def look(self, offer: wire.FileOffer, generation: int | None) -> Future[bytes | Turn]:
        """After `Turn.DOWNLOAD`, call `show_life` every second or so, and then `finish`."""
        answer = self._executor.submit(self._look, offer, generation)
        answer.add_done_callback(lambda _: self._on_answer())
        return answer

    def show_life(self) -> None:
        """Tell the workers that wait that the download goes on."""
        self._executor.submit(self._touch)

    def be_patient(self) -> None:
        """The trainer has been away, and no one could download meanwhile."""
        self._seen_at = time.monotonic()

    def finish(self, data: bytes | None) -> None:
        """Share the downloaded file, or with None give the download up."""
        self._executor.submit(self._finish, data)

    def _look(self, offer: wire.FileOffer, generation: int | None) -> bytes | Turn:
        model = self._run.model(generation) if self._run and generation is not None else None
        if model and (data := _read(model, offer)):
            return data
        if offer.size <= wire.CHUNK_BYTES:
            return Turn.DOWNLOAD
        try:
            return self._look_in_cache(offer)
        except OSError as error:
            self._complain(error)
            return Turn.DOWNLOAD

    def _look_in_cache(self, offer: wire.FileOffer) -> bytes | Turn:
        folder = self._open_cache() / offer.sha256.hex()
        if data := _read(folder / "download", offer):
            return data
        make_private_folder(folder)  # a cache that the user has named may be open to all
        self._lock = try_lock(folder / "lock")
        if self._lock is None:
            sign = offer.sha256, (folder / "lock").stat().st_mtime_ns
            if sign != self._sign_of_life:
                self._sign_of_life, self._seen_at = sign, time.monotonic()
            is_stuck = time.monotonic() - self._seen_at > self._patience
            return Turn.DOWNLOAD if is_stuck else Turn.WAIT
        if data := _read(folder / "download", offer):  # it came just before the lock did
            self._finish(None)
        return data or Turn.DOWNLOAD

    def _open_cache(self) -> Path:
        if self._cache:
            Path(self._cache).mkdir(parents=True, exist_ok=True)
            return Path(self._cache)
        return make_private_folder(Path(tempfile.gettempdir(), f"kifumill-models-{os.getuid()}"))

    def _touch(self) -> None:
        if self._lock:
            with suppress(OSError):
                os.utime(self._lock.fileno())

    def _finish(self, data: bytes | None) -> None:
        if self._lock is None:
            return
        lock, self._lock = self._lock, None
        folder = Path(lock.name).parent
        try:
            with lock:
                if data:
                    _prune(folder)
                    write_atomic(folder / "download", data, durable=False)
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._has_complained:
            log.warning("cannot share models on this node (%s): set delivery.model_cache", error)
        self._has_complained = True


def _read(path: Path, offer: wire.FileOffer) -> bytes | None:
    with suppress(OSError):
        if path.stat().st_size == offer.size and (data := path.read_bytes()):
            return data if wire.FileOffer.of(data) == offer else None
    return None


def _prune(newcomer: Path) -> None:
    remove_drafts(newcomer)
    others = [each for each in newcomer.parent.glob(f"{'[0-9a-f]' * 64}/") if each != newcomer]
    with suppress(FileNotFoundError):  # another worker is pruning too
        others = sorted(filter(is_ours, others), key=lambda each: each.stat().st_mtime_ns)
        for old in others[: 1 - _KEPT_FILES]:
            shutil.rmtree(old)
