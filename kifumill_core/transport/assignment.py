"""How a run wants its games played. It may be large, so workers download it like a model."""

import msgspec

from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Opening
from kifumill_core.transport import wire


class Assignment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The trainer's settings and start positions. `wire.encode` makes the file of it."""

    search: SearchSettings
    selfplay: SelfPlaySettings
    openings: tuple[Opening, ...] = ()
    """Start positions to draw from. With none, and no `book`, games begin at the usual start."""
    book: str = ""
    """The id of a book whose start positions the worker must ask for with `AskRoots`, or empty."""


def decode_assignment(data: bytes) -> Assignment:
    """Raises `WireError` over bad bytes, and over a setting or value that is not known here."""
    return wire.decode_frame(data, msgspec.msgpack.Decoder(Assignment))
