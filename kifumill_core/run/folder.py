"""Where a run keeps what. The collector, the learner and the tools share only these files."""

import logging
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored, write_stored

RUN_FORMAT = 1
_FOLDERS = ("models", "shards", "checkpoints", "status", "logs")

log = logging.getLogger(__name__)


class _Identity(msgspec.Struct):
    format: int
    id: str


@dataclass(frozen=True)
class _Inside:
    """An attribute of a `RunFolder`: the path of one of its files or folders."""

    name: str

    def __get__(self, run: "RunFolder", _: object = None) -> Path:
        return run.path / self.name


@dataclass(frozen=True)
class RunFolder:
    """A run's path, and the random id that its spools know it by."""

    path: Path
    id: str

    config = _Inside("config.toml")
    """The settings in force."""
    models = _Inside("models")
    checkpoints = _Inside("checkpoints")
    logs = _Inside("logs")
    spools = _Inside("spools")
    inbox = _Inside("inbox")
    """The watched folder for models that are trained elsewhere."""

    shards = _Inside("shards")
    write_lock = _Inside("shards/write.lock")
    """A process holds this while it writes to the shards."""
    extent = _Inside("extent")
    """The folder that records how far the shards have reached."""
    set_aside = _Inside("set-aside")
    """The folder that keeps damaged bytes and rejected game batches."""

    collector_lock = _Inside("collector.lock")
    """A collector holds this for as long as it lives. In a copy of the run, nobody holds it."""
    learner_lock = _Inside("learner.lock")
    """A learner holds this for as long as it lives."""

    status = _Inside("status")
    """The folder of the small JSON reports that running processes rewrite."""
    collector_report = _Inside("status/collector.json")
    """A collector rewrites this every second."""
    launcher_report = _Inside("status/launcher.json")
    notice = _Inside("status/address.json")
    """Says where the collector listens. A collector removes it when it stops."""
    witness = _Inside("status/witness.json")

    settings_history = _Inside("history/settings.json")
    ratings = _Inside("history/ratings.json")
    decisions = _Inside("history/decisions.json")
    throughput = _Inside("history/throughput.json")
    training_files = _Inside("history/data.json")

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """The run at `path`. Raises KifumillError if there is none."""
        identity = read_stored(Path(path) / "run.json", _Identity, RUN_FORMAT, "restore it")
        if identity is None:
            raise KifumillError(
                f"{path} is not a run folder (it has no run.json): name one made with --dir"
            )
        return cls(Path(path), identity.id)

    @classmethod
    def create(cls, path: str | os.PathLike[str]) -> Self:
        """Open the run at `path`, starting one if there is none. Racing callers get the same."""
        folder = Path(path)
        if folder.exists() and not folder.is_dir():
            raise KifumillError(f"{path} is a file: give a folder for the run")
        if folder.is_dir() and not (folder / "run.json").exists():
            _refuse_to_take_over(folder)
            _warn_if_unrelated(folder)
        for name in _FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        if not (folder / "run.json").exists():
            identity = _Identity(RUN_FORMAT, secrets.token_hex(16))
            draft = folder / f".run.{identity.id}"
            write_stored(draft, identity)
            try:
                os.link(draft, folder / "run.json")  # unlike a rename, this never overwrites
            except FileExistsError:
                pass
            finally:
                draft.unlink()
        return cls.open(path)

    @property
    def has_had_collector(self) -> bool:
        """Whether a trainer has ever collected games here, or does so now."""
        return self.collector_lock.exists() or self.collector_report.exists()

    def model(self, generation: int) -> Path:
        return self.models / f"{generation:06d}.onnx"

    def generations(self) -> list[int]:
        """The published models that are still kept, oldest first."""
        return numbered(self.models, ".onnx")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{step:012d}.npz"

    def saved_step(self) -> int:
        """Of the newest checkpoint. 0 if there is none."""
        return max(numbered(self.checkpoints, ".npz"), default=0)


def numbered(folder: Path, suffix: str) -> list[int]:
    """The numbers of the files named NUMBER + `suffix`, in order."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each name is most of the cost)
    except FileNotFoundError:
        return []
    stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return sorted(int(stem) for stem in stems if stem.isascii() and stem.isdigit())


def _refuse_to_take_over(folder: Path) -> None:
    """A run would prune or replace another program's files that are named as its own are."""
    if numbered(folder / "shards", ".kms"):
        return
    names = [
        *("checkpoints" for _ in numbered(folder / "checkpoints", ".npz")),
        *("models" for _ in numbered(folder / "models", ".onnx")[1:]),
        *(["models"] if (folder / "models" / "latest.onnx").exists() else []),
    ]
    if names and not (folder / "run.json").exists():  # last, since a racing caller writes it first
        raise KifumillError(
            f"{folder} is not a run, and a run would delete or replace files in "
            f"{folder / names[0]}: name another folder"
        )


def _warn_if_unrelated(folder: Path) -> None:
    """Warn if a new run's folder holds other files.

    Empty folders of our own names do not count, since another process that is creating the same
    run makes them before it writes run.json.
    """
    others = (
        path.name
        for path in folder.iterdir()
        if not path.name.startswith((".", "run.json"))
        and not (path.name in _FOLDERS and path.is_dir() and not any(path.iterdir()))
    )
    if (other := next(others, None)) and not (folder / "run.json").exists():
        log.warning(
            "%s is not a run and is not empty (it holds %r): a run is made among its files. "
            "If you meant another folder, stop and name that",
            *(folder, other),
        )
