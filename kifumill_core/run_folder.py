"""Where a run keeps what. The collector, the learner and the tools share only these files."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from kifumill_core.errors import KifumillError
from kifumill_core.files import write_atomic

RUN_FORMAT = 1


class _Identity(msgspec.Struct):
    format: int
    id: str


@dataclass(frozen=True)
class RunFolder:
    path: Path
    id: str

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        marker = Path(path) / "run.json"
        try:
            identity = msgspec.json.decode(marker.read_bytes(), type=_Identity)
        except (FileNotFoundError, NotADirectoryError):
            raise KifumillError(
                f"{path} is not a run folder (it has no run.json): name one made with --dir"
            ) from None
        except msgspec.DecodeError as error:
            raise KifumillError(f"{marker} is damaged ({error}): restore it") from None
        if identity.format > RUN_FORMAT:
            raise KifumillError(f"{path} has run format {identity.format}: upgrade kifumill")
        return cls(Path(path), identity.id)

    @classmethod
    def create(cls, path: str | os.PathLike[str]) -> Self:
        """Open the run at `path`, starting one if there is none. Racing callers get the same."""
        folder = Path(path)
        if folder.exists() and not folder.is_dir():
            raise KifumillError(f"{path} is a file: give a folder for the run")
        for name in ("models", "shards", "checkpoints", "status", "logs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        if not (folder / "run.json").exists():
            identity = _Identity(RUN_FORMAT, secrets.token_hex(16))
            offer = folder / f".run.{identity.id}"
            write_atomic(offer, msgspec.json.encode(identity))
            try:
                os.link(offer, folder / "run.json")  # unlike a rename, this never overwrites
            except FileExistsError:
                pass
            finally:
                offer.unlink()
        return cls.open(path)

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
        return sorted(int(path.stem) for path in self.models.glob("*.onnx") if path.stem.isdigit())
