"""What each format can hold, binary and text alike. Filters and losses are worked out from this."""

from typing import NamedTuple

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.game_files import GameFormat
from kifumill_core.formats.teacher.huffman import HCP, Codec
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.text_records import TEXT_READERS


class Kind(NamedTuple):
    """A format, by what it can say of a position."""

    name: str
    binary: TeacherFormat | None
    """None for text."""
    has_moves: bool = True
    has_labels: bool = True
    """Whether it has scores and results."""
    has_numbers: bool = False
    """Whether it stores move numbers. Without them, a game is known to begin at move 1 only if it
    has the usual start."""
    has_visits: bool = False

    @property
    def single(self) -> PositionFormat | None:
        """The format, if its records are single positions."""
        return self.binary if isinstance(self.binary, PositionFormat) else None

    @property
    def codec(self) -> Codec:
        return self.single.codec if self.single else HCP

    @property
    def scale(self) -> float:
        """The customary one."""
        return self.binary.scale if self.binary else SCALE


def _binary_kind(known: TeacherFormat) -> Kind:
    if isinstance(known, PositionFormat):
        return Kind(known.name, known, known.has("move"), known.has_labels, known.has("ply"))
    assert isinstance(known, GameFormat)
    has_numbers, has_visits = known.has_move_numbers, known.visits is not None
    return Kind(known.name, known, has_numbers=has_numbers, has_visits=has_visits)


SFEN = Kind("SFEN", None, has_labels=False, has_numbers=True)
BINARY_KINDS = {extension: _binary_kind(known) for extension, known in FORMATS.items()}
KINDS = {
    **BINARY_KINDS,
    **{extension: Kind(extension[1:4].upper(), None) for extension in TEXT_READERS},
    **dict.fromkeys((".sfen", ".usi"), SFEN),
}
"""By extension."""
