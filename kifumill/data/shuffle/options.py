"""What `kifumill shuffle` was asked, and the names of the files that it writes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kifumill.data.positions.buckets import MOST_RECORD_BYTES
from kifumill.data.positions.kinds import BINARY_KINDS, Kind
from kifumill.data.positions.request import Request
from kifumill.data.stamps import shown
from kifumill_core.formats.teacher.plies import ONE_MOVE_GAMES
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.system.errors import KifumillError

VALIDATION = "validation"
"""What stands in the name of that file where a piece has its number."""
_TARGETS = {
    extension: kind
    for extension, kind in BINARY_KINDS.items()
    if kind.has_visits or (kind.single and kind.single.record_bytes <= MOST_RECORD_BYTES)
}


@dataclass(frozen=True, kw_only=True)
class Shuffle(Request):
    """The fields are the command's options."""

    average: bool = False
    validation: float | None = None
    split: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out.suffix.lower() not in _TARGETS:
            names = ", ".join(_TARGETS)
            raise KifumillError(f"--out {shown(self.out)}: end the name in one of {names}")
        if self.validation is not None and not 0 < self.validation < 1:
            raise KifumillError(
                f"--validation {self.validation:g} is no share: give one between 0 and 1, as 0.01"
            )
        if self.average and not self.target.has_labels:
            raise KifumillError(f"{self.target.name} has nothing to average: give --unique instead")
        if self.average and self.unique:
            raise KifumillError("--average already writes each position once: leave out --unique")

    @cached_property
    def target(self) -> Kind:
        return _TARGETS[self.out.suffix.lower()]

    @property
    def record_format(self) -> PositionFormat:
        """Of the records in the buckets."""
        return self.target.single or ONE_MOVE_GAMES

    @property
    def joins_copies(self) -> bool:
        """Whether each position is written once."""
        return self.unique or self.average

    def pieces(self) -> list[Path]:
        """The files to train on: `a.psv`, or with `split` `a-000.psv`, `a-001.psv` and so on."""
        if not self.split:
            return [self.out]
        digits = max(3, len(str(self.split - 1)))
        return [self._named(f"{number:0{digits}}") for number in range(self.split)]

    def outputs(self) -> list[Path]:
        """The pieces, and after them any validation file."""
        return self.pieces() + ([self._named(VALIDATION)] if self.validation else [])

    def _named(self, tag: str) -> Path:
        return self.out.with_stem(f"{self.out.stem}-{tag}")
