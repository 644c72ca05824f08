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
class RunFolder:
    """A run's path, and the random id that its spools know it by."""

    path: Path
    id: str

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
    def config(self) -> Path:
        """The settings in force."""
        return self.path / "config.toml"

    @property
    def models(self) -> Path:
        return self.path / "models"

    @property
    def shards(self) -> Path:
        return self.path / "shards"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def status(self) -> Path:
        """Small JSON reports that running processes rewrite."""
        return self.path / "status"

    @property
    def collector_lock(self) -> Path:
        """A collector holds this for as long as it lives. A copy of the run does not copy that."""
        return self.path / "collector.lock"

    @property
    def collector_report(self) -> Path:
        """A collector rewrites this every second."""
        return self.status / "collector.json"

    @property
    def has_had_collector(self) -> bool:
        """Whether a trainer has ever collected games here, or does so now."""
        return self.collector_lock.exists() or self.collector_report.exists()

    @property
    def learner_lock(self) -> Path:
        """A learner holds this for as long as it lives."""
        return self.path / "learner.lock"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def spools(self) -> Path:
        return self.path / "spools"

    @property
    def inbox(self) -> Path:
        """The watched folder for models that are trained elsewhere."""
        return self.path / "inbox"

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
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _refuse_to_take_over(folder: Path) -> None:
    """A run would prune or replace another program's files that are named as its own are."""
    if not folder.is_dir() or (folder / "run.json").exists() or numbered(folder / "shards", ".kms"):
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
    """A racing caller may have made our folders, but fills them only once there is a run.json."""
    if not folder.is_dir() or (folder / "run.json").exists():
        return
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
