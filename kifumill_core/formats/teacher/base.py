"""What every teacher format has, and the rule by which a file is of the wrong format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from kifumill_core.formats.imported import BinaryFindings, Skip
from kifumill_core.formats.scores import SCALE
from kifumill_core.records.game import Game
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

HEAD_BYTES = 1 << 16
"""How much of a file's beginning decides whether it is of the format that its name says."""

Writer = Callable[[Game, Setup, float], bytes]
"""Takes a game, its parsed start position and the score scale."""


class Remainder(NamedTuple):
    """The bytes at the end of a file that are no whole record."""

    size: int
    truncated: bool
    """True if the file ends inside a record. False if damage hides where the records start."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TeacherFormat(ABC):
    """Either a `PositionFormat` or a `GameFormat`. Scores are always for the side to move."""

    name: str
    """For messages."""
    extensions: tuple[str, ...]
    scale: float = SCALE
    """The customary one: value = 1 / (1 + exp(-score / scale))."""
    counts_mate_plies: bool = False
    """Whether a mate scores 32,000 less its plies, as in YaneuraOu. Otherwise it scores 30,000."""
    is_for_dlshogi: bool = False
    """Whether dlshogi's loader reads it. That aborts on a handicap, and trains on a move of 0."""

    @property
    def record_bytes(self) -> int:
        """0 where a record is a game, and so has no fixed size."""
        return 0

    @property
    def has_labels(self) -> bool:
        """Whether its positions come with scores and results, so that they can be learned from."""
        return True

    @property
    @abstractmethod
    def writer(self) -> Writer | None:
        """None if the format is only read."""

    @abstractmethod
    def read(self, file: BinaryIO, scale: float, skip: Skip) -> BinaryFindings:
        """Stream the legal records after `skip`, and a fault for each of the others."""

    @abstractmethod
    def count_unreadable(self, head: bytes) -> tuple[int, int]:
        """How many records in a file's first bytes hold no position, and how many there are."""

    def check_head(self, head: bytes, label: str) -> None:
        """Refuse the file `label` if most records in its first `HEAD_BYTES` hold no position."""
        if len(head) > 1 and not head.strip(b"\0"):
            raise KifumillError(
                f"{label} begins with {len(head):,} bytes that are all zero, as a failed copy "
                "does, so it was not read: fetch or copy it again"
            )
        unreadable, records = self.count_unreadable(head)
        if 2 * unreadable > records:
            raise KifumillError(
                f"{label} is not {self.name}, as {unreadable:,} of its first {records:,} records "
                "cannot be read: check its extension"
            )
