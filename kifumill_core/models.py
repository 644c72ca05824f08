"""A run's published models: RUN/models/NNNNNN.onnx, where each came from, and which are kept.

Any process may publish; a lock on the folder orders them. A model's record is written before the
model, so a model that can be seen always has one.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from kifumill_core.config import Config
from kifumill_core.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.run_folder import RunFolder

Origin = Literal["random", "user", "learner"]
RECORD_FORMAT = 1

log = logging.getLogger(__name__)


class ModelRecord(msgspec.Struct, frozen=True):
    format: int
    origin: Origin
    lineage: str = ""
    """Shared by a learner's checkpoints and the models made from them."""


def latest_generation(run: RunFolder) -> int | None:
    return max(run.generations(), default=None)


def model_record(run: RunFolder, generation: int) -> ModelRecord:
    """A model with no readable record was put there by hand, so it is the user's."""
    try:
        record = run.model(generation).with_suffix(".json").read_bytes()
        return msgspec.json.decode(record, type=ModelRecord)
    except (FileNotFoundError, msgspec.DecodeError):
        return ModelRecord(RECORD_FORMAT, "user")


def publish_model(run: RunFolder, model: bytes, origin: Origin) -> int:
    """Make `model` the newest, unless it already is. Returns its generation."""
    with _locked(run):
        return _publish(run, model, ModelRecord(RECORD_FORMAT, origin))


def succeed_model(run: RunFolder, incumbent: int | None, model: bytes, lineage: str) -> int | None:
    """Publish a learner's model, but only while `incumbent` is still the newest."""
    with _locked(run):
        if latest_generation(run) != incumbent:
            return None
        return _publish(run, model, ModelRecord(RECORD_FORMAT, "learner", lineage))


def ensure_first_model(run: RunFolder, config: Config, model_path: Path | None = None) -> int:
    """Give a run with no model the user's, or random weights. Returns the newest generation."""
    path = model_path or config.network.first_model
    with _locked(run):
        if (latest := latest_generation(run)) is not None:
            if path and model_record(run, run.generations()[0]).origin != "user":
                log.warning("the run began without %s: to serve it, copy it to %s", path, run.inbox)
            _link_latest(run, latest)  # a kill may have come between the model and its link
            return latest
        # These load ONNX, which a restart has no need to wait for.
        from kifumill_core.network.initial import random_model
        from kifumill_core.network.intake import read_model

        if path:
            return _publish(run, read_model(Path(path)), ModelRecord(RECORD_FORMAT, "user"))
        model = random_model(config.network, config.network.seed)
        return _publish(run, model, ModelRecord(RECORD_FORMAT, "random"))


def prune_models(run: RunFolder, keep: int) -> None:
    """Delete all but the newest `keep` (0: all), the first, and any pinned by NNNNNN.keep."""
    if keep == 0:
        return
    with _locked(run):
        for generation in run.generations()[1:-keep]:
            model = run.model(generation)
            if not model.with_suffix(".keep").exists():
                model.with_suffix(".json").unlink(missing_ok=True)
                model.unlink(missing_ok=True)


@contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    with (run.models / ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _publish(run: RunFolder, model: bytes, record: ModelRecord) -> int:
    remove_drafts(run.models)
    generation = latest_generation(run)
    if generation is None or run.model(generation).read_bytes() != model:
        generation = 0 if generation is None else generation + 1
        write_atomic(run.model(generation).with_suffix(".json"), msgspec.json.encode(record))
        write_atomic(run.model(generation), model)
    _link_latest(run, generation)
    return generation


def _link_latest(run: RunFolder, generation: int) -> None:
    latest, draft = run.models / "latest.onnx", run.models / ".latest.tmp"
    if latest.exists() and latest.samefile(run.model(generation)):
        return
    draft.unlink(missing_ok=True)
    os.link(run.model(generation), draft)
    draft.replace(latest)
    sync_folder(run.models)
