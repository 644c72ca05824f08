"""The options that `convert` and `shuffle` share."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from kifumill.data.stamps import shown
from kifumill_core.formats.scores import given_scale
from kifumill_core.system.errors import KifumillError


@dataclass(frozen=True)
class Request:
    """What the command was asked. The fields are its options."""

    files: Sequence[Path]
    out: Path
    _: KW_ONLY
    unique: bool = False
    without: Sequence[Path] = ()
    skip_checks: bool = False
    skip_captures: bool = False
    max_score: int | None = None
    min_ply: int | None = None
    max_ply: int | None = None
    only_entering_king: bool = False
    score_scale: float | None = None
    """To which the scores are converted. With None they are copied."""
    input_scale: float | None = None
    """Of all the inputs' scores. With None, each file has that of its mark or its format."""
    memory_mb: int = 1024

    def __post_init__(self) -> None:
        given_scale(self.score_scale)
        given_scale(self.input_scale, "--input-scale")
        if self.max_ply is not None and (self.min_ply or 0) > self.max_ply:
            raise KifumillError(
                f"--min-ply {self.min_ply} is above --max-ply {self.max_ply}: swap them"
            )

    @property
    def has_ply_range(self) -> bool:
        return self.min_ply is not None or self.max_ply is not None

    def require_free(self, outputs: Iterable[Path], may_be_folder: bool = False) -> None:
        """Refuse to write over an input or a folder."""
        read = {path.resolve() for path in (*self.files, *self.without)}
        for path in outputs:
            if (is_input := path.resolve() in read) or (path.is_dir() and not may_be_folder):
                what = "an input" if is_input else "a folder"
                raise KifumillError(f"{shown(path)} is {what}: choose another name for --out")
