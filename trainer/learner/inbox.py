"""The watched folder: any valid model put in RUN/inbox becomes the run's newest.

A file is tried once it has stopped changing, with its side files. One that fails is tried again
when anything in the folder changes. The user's files are never moved or deleted.
The same thread sees to it that the newest model stays whole.
"""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill_core.config import Config
from kifumill_core.network.onnx.trial import read_user_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import (
    latest_generation,
    mend_newest_model,
    prune_models,
    publish_model,
    says_nothing_of_the_model,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.pauses import Pause
from kifumill_core.system.versioned_json import read_stored, write_stored

Stamps = dict[str, tuple[int, int]]
"""For each file's name, the time of its last change in nanoseconds and its size."""

_POLL_SECONDS = 1.0
_BUSY_SECONDS = 60.0
_SERVED_FORMAT = 1

log = logging.getLogger(__name__)


class _Served(msgspec.Struct):
    format: int = _SERVED_FORMAT
    models: dict[str, Stamps] = {}
    """Each published model's files as they were then, so that a restart does not serve it again."""


def watch_inbox(run: RunFolder, config: Config, stop: threading.Event) -> None:
    """Publish the models that arrive in the run's inbox, until `stop` is set."""
    inbox, newest = Inbox(run, config.learner.keep_models), NewestModel(run)
    pause = Pause("publishing from the inbox")
    while not stop.is_set():
        try:
            inbox.poll()
            newest.poll()
            pause.update("")
        except (KifumillError, OSError) as error:  # a full disk, for one: the model waits
            pause.update(getattr(error, "strerror", None) or str(error))
        stop.wait(_POLL_SECONDS)


class NewestModel:
    """Checks the newest model once it has stopped changing, and again if it ever changes."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._before = self._checked = self._stamp()

    def poll(self) -> None:
        before, self._before = self._before, self._stamp()
        if before == self._before != self._checked:
            try:
                mend_newest_model(self._run)
            except KifumillError as error:
                log.warning("%s", error)
            self._checked = before

    def _stamp(self) -> tuple[int, int, int] | None:
        with suppress(FileNotFoundError):
            if (generation := latest_generation(self._run)) is not None:
                status = self._run.model(generation).stat()
                return generation, status.st_mtime_ns, status.st_size
        return None


class Inbox:
    """A run's inbox, and the record of which of its files have been served."""

    def __init__(self, run: RunFolder, keep_models: int) -> None:
        self._run, self._keep_models = run, keep_models
        self._ledger = run.path / "inbox.json"
        self._served = read_stored(self._ledger, _Served, _SERVED_FORMAT) or _Served()
        self._before: Stamps = {}
        self._refused: dict[str, tuple[Stamps, str]] = {}
        self._busy_until: dict[str, float] = {}
        """For each model that the machine had no memory or time to try, when to try again."""

    def poll(self) -> None:
        """Publish, oldest first, the new models that are as they were at the last poll."""
        self._run.inbox.mkdir(exist_ok=True)
        before, now = self._before, _stamps(self._run.inbox)
        self._before = now
        self._refused = {name: why for name, why in self._refused.items() if name in now}
        models = [name for name in now if name.lower().endswith(".onnx")]
        for name in sorted(models, key=now.__getitem__):
            files = _files_of(name, now)
            if files == _files_of(name, before) and files != self._served.models.get(name):
                self._try(name, now)

    def _try(self, name: str, folder: Stamps) -> None:
        refused_in, reason = self._refused.get(name, ({}, ""))
        if refused_in == folder or time.monotonic() < self._busy_until.get(name, 0):
            return
        try:
            model, source = read_user_model(self._run.inbox / name)
        except KifumillError as error:
            if says_nothing_of_the_model(error):
                self._busy_until[name] = time.monotonic() + _BUSY_SECONDS
                log.warning("trying again in a minute: %s", error)
                return
            if str(error) != reason:
                log.warning("ignoring, until it changes: %s", error)
            self._refused[name] = folder, str(error)
            return
        files = _files_of(name, folder)
        if files != _files_of(name, _stamps(self._run.inbox)):
            return
        generation = publish_model(self._run, model, "user", source)
        log.info(
            "%s (SHA-256 %s) is now model %d", self._run.inbox / name, source.sha256, generation
        )
        kept = {other: was for other, was in self._served.models.items() if other in folder}
        self._served = _Served(models={**kept, name: files})
        write_stored(self._ledger, self._served)
        prune_models(self._run, self._keep_models)


def _stamps(folder: Path) -> Stamps:
    stamps = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if not path.name.startswith(".") and path.is_file():
                status = path.stat()
                stamps[path.name] = status.st_mtime_ns, status.st_size
    return stamps


def _files_of(model: str, folder: Stamps) -> Stamps:
    """A model and what exporters name its side file: NAME.onnx.data, NAME.onnx_data, NAME.data."""
    names = (model, f"{model}.data", f"{model}_data", f"{Path(model).stem}.data")
    return {name: folder[name] for name in names if name in folder}
