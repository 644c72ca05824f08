"""The watched folder: any valid model put in RUN/inbox becomes the run's newest.

A file is tried once it has stopped changing, with its side files. One that fails is tried again
when anything in the folder changes. The user's files are never moved or deleted.
"""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill_core.config import Config
from kifumill_core.errors import KifumillError
from kifumill_core.files import write_atomic
from kifumill_core.models import prune_models, publish_model
from kifumill_core.run_folder import RunFolder

Stamps = dict[str, tuple[int, int]]
"""For each file's name, the time of its last change in nanoseconds and its size."""

_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


class _Served(msgspec.Struct):
    format: int = 1
    models: dict[str, Stamps] = {}
    """Each published model's files as they were then, so that a restart does not serve it again."""


def watch_inbox(run: RunFolder, config: Config, stop: threading.Event) -> None:
    inbox, complaint = Inbox(run, config.learner.keep_models), ""
    while not stop.is_set():
        try:
            inbox.poll()
            complaint = ""
        except OSError as error:  # a full disk, for one: the model waits in the folder
            if complaint != (complaint := error.strerror or str(error)):
                log.warning(
                    "cannot publish from %s, and will keep trying: %s", run.inbox, complaint
                )
        stop.wait(_POLL_SECONDS)


class Inbox:
    def __init__(self, run: RunFolder, keep_models: int) -> None:
        self._run, self._keep_models = run, keep_models
        self._ledger = run.path / "inbox.json"
        self._served = _Served()
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._served = msgspec.json.decode(self._ledger.read_bytes(), type=_Served)
        self._before: Stamps = {}
        self._refused: dict[str, tuple[Stamps, str]] = {}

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
        # Loading ONNX is put off until now, so that the collector starts at once.
        from kifumill_core.network.intake import read_model

        refused_in, reason = self._refused.get(name, ({}, ""))
        if refused_in == folder:
            return
        try:
            model = read_model(self._run.inbox / name)
        except KifumillError as error:
            if str(error) != reason:
                log.warning("ignoring, until it changes: %s", error)
            self._refused[name] = folder, str(error)
            return
        files = _files_of(name, folder)
        if files != _files_of(name, _stamps(self._run.inbox)):
            return
        generation = publish_model(self._run, model, "user")
        log.info("%s is now model %d", self._run.inbox / name, generation)
        kept = {other: was for other, was in self._served.models.items() if other in folder}
        self._served = _Served(models={**kept, name: files})
        write_atomic(self._ledger, msgspec.json.encode(self._served))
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
