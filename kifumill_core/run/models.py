"""A run's published models: RUN/models/NNNNNN.onnx, where each came from, and which are kept.

Any process may publish; a lock on the folder orders them. A model's record is written before the
model, so a model that can be seen always has one.
"""

import hashlib
import logging
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from kifumill_core.config import Config
from kifumill_core.network.onnx.trial import Source, read_user_model
from kifumill_core.run.folder import RunFolder, numbered
from kifumill_core.system.errors import KifumillError, is_out_of_memory
from kifumill_core.system.files import (
    file_sha256,
    remove_drafts,
    sync_folder,
    wait_for_lock,
    write_atomic,
)
from kifumill_core.system.versioned_json import read_stored, write_stored

Origin = Literal["random", "user", "learner"]
RECORD_FORMAT = 1
_NO_VERDICT = re.compile(r"MemoryError|bad_alloc|Cannot allocate|Killed|did not (load|end) in")
"""How the trial of a model ends when the machine has too little memory or time for it."""

log = logging.getLogger(__name__)


class Course(msgspec.Struct, frozen=True, kw_only=True):
    """Where steering has brought a network. A model's record keeps it, for going back."""

    since: int = 0
    """The run's positions when the network last grew, went back or had its rate cut."""
    steps_back: int = 0
    """How far growth has set back the schedule of the learning rate."""
    first_match_step: int = 0
    """Before this step, a grown network does not challenge the model that plays."""
    cuts: int = 0
    """Of the rate, at the present size."""
    rate_share: float = 1.0
    """What those have left of it."""


class Descent(msgspec.Struct, frozen=True):
    """How a learner's network began. Its checkpoints and its models' records hold this."""

    name: str = ""
    """Of the file that `learner.start_from` named. Empty if it began with random weights."""
    path: str = ""
    sha256: str = ""
    overruled: dict[str, int | bool | str] = {}
    """The shape that the settings gave, if a model or steering gave the network another."""
    fine_tuning: bool = False
    """Whether its weights came from the user, so that `learner.fine_tuning_rate` holds."""
    course: Course = Course()


class ModelRecord(msgspec.Struct, frozen=True):
    """RUN/models/NNNNNN.json: where a model came from."""

    format: int
    origin: Origin
    lineage: str = ""
    """Shared by a learner's checkpoints and the models made from them."""
    sha256: str = ""
    """Of the model as it was published. Older records have none."""
    source: Source | None = None
    descent: Descent | None = None
    """Of a learner's model. Older records have none."""
    restores: int | None = None
    """The generation that this is a copy of, if `kifumill rollback` made it."""


class FirstModel(NamedTuple):
    """A run's first model, as the learner makes it of `network.module`."""

    model: bytes
    origin: Origin
    source: Source | None


def new_lineage() -> str:
    """For a network that no model so far has come from."""
    return secrets.token_hex(8)


def says_nothing_of_the_model(error: KifumillError) -> bool:
    """Whether a model's trial failed for want of memory or time, so that it may well be sound."""
    return is_out_of_memory(error) or bool(_NO_VERDICT.search(str(error)))


def latest_generation(run: RunFolder) -> int | None:
    """The newest model's number. None if the run has no model."""
    return max(run.generations(), default=None)


def model_record(run: RunFolder, generation: int) -> ModelRecord:
    """A model with no readable record was put there by hand, so it is the user's."""
    return _read_record(run, generation) or ModelRecord(RECORD_FORMAT, "user")


def model_sources(run: RunFolder) -> dict[int, Source]:
    """By generation, oldest first, the file of each model that a user gave, kept or not."""
    generations = numbered(run.models, ".json")
    return {each: source for each in generations if (source := model_record(run, each).source)}


def publish_model(
    run: RunFolder, model: bytes, origin: Origin, source: Source | None = None
) -> int:
    """Make `model` the newest, unless it already is. Returns its generation."""
    with _locked(run):
        return _publish(run, model, ModelRecord(RECORD_FORMAT, origin, source=source))


def succeed_model(
    run: RunFolder,
    incumbent: int | None,
    model: bytes,
    lineage: str,
    descent: Descent | None = None,
) -> int | None:
    """Publish a learner's model, but only while `incumbent` is still the newest."""
    with _locked(run):
        if latest_generation(run) != incumbent:
            return None
        return _publish(run, model, ModelRecord(RECORD_FORMAT, "learner", lineage, descent=descent))


def restore_model(run: RunFolder, generation: int) -> int:
    """Publish a kept model again, and pin it with all that came after it. Gives its new number."""
    with _locked(run):
        if generation not in (kept := run.generations()):
            nearest = sorted(sorted(kept, key=lambda each: abs(each - generation))[:5])
            fix = f"give one that it keeps, such as {', '.join(map(str, nearest))}"
            raise KifumillError(
                f"{run.path} has no model {generation}: {fix if kept else 'it has none yet'}"
            )
        if damage := model_damage(run, generation):
            raise KifumillError(f"{damage}, or go back to another model")
        record, restored = model_record(run, generation), kept[-1] + 1
        for each in (*kept[kept.index(generation) :], restored):
            with run.model(each).with_suffix(".keep").open("ab") as pin:
                pin.write(b"rollback\n")  # the rater then no longer takes a pin for its own
        original = generation if record.restores is None else record.restores
        record = msgspec.structs.replace(record, lineage=new_lineage(), restores=original)
        _add(run, restored, run.model(generation).read_bytes(), record)
        _link_latest(run, restored)
        return restored


def ensure_first_model(
    run: RunFolder, config: Config, of_module: Callable[[], FirstModel | None] = lambda: None
) -> int:
    """Give a run with no model the user's, or random weights. Returns the newest generation.

    Only the learner imports `network.module`, so only it can give `of_module`.
    """
    path = config.network.first_model
    with _locked(run):
        if (latest := latest_generation(run)) is not None:
            if path and model_record(run, run.generations()[0]).origin != "user":
                log.warning("the run began without %s: to serve it, copy it to %s", path, run.inbox)
            latest = _mend(run, latest)
            _link_latest(run, latest)  # a kill may have come between the model and its link
            return latest
        if not path and (first := of_module()):
            record = ModelRecord(RECORD_FORMAT, first.origin, source=first.source)
            return _publish(run, first.model, record)
        if config.network.module and config.learner.start_from and not path:
            raise KifumillError(
                "only a learner can make a model of network.module and learner.start_from: "
                "begin with `kifumill run` or `train`, or give an ONNX model"
            )
        if path := path or config.learner.start_from:
            model, source = read_user_model(Path(path))
            return _publish(run, model, ModelRecord(RECORD_FORMAT, "user", source=source))
        # This loads ONNX, which a restart has no need to wait for.
        from kifumill_core.network.initial import random_model

        model = random_model(config.network, config.network.seed)
        return _publish(run, model, ModelRecord(RECORD_FORMAT, "random"))


def mend_newest_model(run: RunFolder) -> None:
    """If the newest model is damaged, set it aside, and publish the last sound one again."""
    with _locked(run):
        if (latest := latest_generation(run)) is not None:
            _mend(run, latest)


def prune_models(run: RunFolder, keep: int) -> None:
    """Delete all but the newest `keep` (0: all), the first, and any pinned by NNNNNN.keep.

    The record of a model from a user's file stays, since games go on naming that model.
    """
    if keep == 0:
        return
    with _locked(run):
        for generation in run.generations()[1:-keep]:
            model = run.model(generation)
            if not model.with_suffix(".keep").exists():
                if model_record(run, generation).source is None:
                    model.with_suffix(".json").unlink(missing_ok=True)
                model.unlink(missing_ok=True)


def _locked(run: RunFolder) -> BinaryIO:
    run.models.mkdir(exist_ok=True)
    return wait_for_lock(run.models / ".lock")


def _read_record(run: RunFolder, generation: int) -> ModelRecord | None:
    return read_stored(run.model(generation).with_suffix(".json"), ModelRecord, RECORD_FORMAT)


def _mend(run: RunFolder, newest: int) -> int:
    """The sound model gets a new number: games name the damaged one's, and workers may hold it."""
    if not (damage := model_damage(run, newest)):
        return newest
    if (record := _read_record(run, newest)) is None:  # the user's file may still be arriving
        log.warning("workers cannot play the newest model. %s, or delete it", damage)
        return newest
    last = newest - 1 if record.restores is None else record.restores
    earlier = (each for each in reversed(run.generations()) if each <= last)
    if (sound := next((each for each in earlier if not model_damage(run, each)), None)) is None:
        raise KifumillError(f"the run has no sound model. {damage}, or delete it to begin anew")
    record = record if sound == record.restores else model_record(run, sound)
    generation = _publish(run, run.model(sound).read_bytes(), record)
    aside = run.model(newest).replace(run.model(newest).with_suffix(".damaged"))
    log.warning(
        "%s is damaged, and is kept as %s: model %d is served again, as model %d",
        *(run.model(newest), aside.name, sound, generation),
    )
    return generation


def model_damage(run: RunFolder, generation: int) -> str:
    """Why the model cannot be played, with its path. Empty if it can. Raises if that is unknown."""
    path, published = run.model(generation), model_record(run, generation).sha256
    if file_sha256(path) == published:
        return ""
    try:
        read_user_model(path)
    except KifumillError as error:
        if says_nothing_of_the_model(error):
            raise KifumillError(
                f"there was too little memory or time to check {path}: free some, and start again"
            ) from error
        return str(error)
    if published:
        log.warning("%s has changed since it was published, and is used as it now is", path)
    return ""


def _publish(run: RunFolder, model: bytes, record: ModelRecord) -> int:
    remove_drafts(run.models)
    generation = latest_generation(run)
    if generation is None or run.model(generation).read_bytes() != model:
        generation = 0 if generation is None else generation + 1
        _add(run, generation, model, record)
    _link_latest(run, generation)
    return generation


def _add(run: RunFolder, generation: int, model: bytes, record: ModelRecord) -> None:
    record = msgspec.structs.replace(record, sha256=hashlib.sha256(model).hexdigest())
    write_stored(run.model(generation).with_suffix(".json"), record)
    write_atomic(run.model(generation), model)


def _link_latest(run: RunFolder, generation: int) -> None:
    latest, draft = run.models / "latest.onnx", run.models / ".latest.tmp"
    if latest.exists() and latest.samefile(run.model(generation)):
        return
    draft.unlink(missing_ok=True)
    os.link(run.model(generation), draft)
    draft.replace(latest)
    sync_folder(run.models)


def find_model(path: Path) -> Path:
    """A run folder stands for its latest model."""
    if not path.is_dir():
        return path
    run = RunFolder.open(path)
    if (generation := latest_generation(run)) is None:
        raise KifumillError(f"{path} has no model yet: train it first, or give an ONNX file")
    return run.model(generation)
