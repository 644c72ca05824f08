"""How a run wants its games played. It may be large, so workers download it like a model."""

from typing import Any

import msgspec

from kifumill_core.config.growth import adopt_settings, stated_settings, without_new_defaults
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Opening
from kifumill_core.transport import wire


class Assignment(msgspec.Struct, frozen=True):
    """The trainer's settings and openings, as this release understands them."""

    search: SearchSettings
    selfplay: SelfPlaySettings
    openings: tuple[Opening, ...] = ()
    book: str = ""
    """If given, the id of a book that is not in `openings`, and is had through `AskRoots`."""
    ignored: tuple[str, ...] = ()
    """What a newer trainer asks for and this release cannot do, as `section.key`."""


class _Sent(msgspec.Struct, omit_defaults=True):
    search: dict[str, Any]
    selfplay: dict[str, Any]
    openings: tuple[Opening, ...] = ()
    book: str = ""


_DECODER = msgspec.msgpack.Decoder(_Sent)


def encode_assignment(assignment: Assignment) -> bytes:
    """Any release can read the result, as long as it uses nothing that came after that release."""
    sections = stated_settings(assignment.search), stated_settings(assignment.selfplay)
    return wire.encode(_Sent(*sections, assignment.openings, assignment.book))


def for_first_release(assignment: Assignment) -> Assignment:
    """Its workers exit at a setting that they do not know, so a mere default is kept from them."""
    search, selfplay = (
        without_new_defaults(assignment.search),
        without_new_defaults(assignment.selfplay),
    )
    return msgspec.structs.replace(assignment, search=search, selfplay=selfplay)


def decode_assignment(data: bytes) -> Assignment:
    """Raises `WireError` if the bytes are no assignment."""
    sent, ignored = wire.decode_frame(data, _DECODER)
    try:
        search, in_search = adopt_settings(SearchSettings, sent.search)
        selfplay, in_selfplay = adopt_settings(SelfPlaySettings, sent.selfplay)
    except msgspec.ValidationError as error:
        raise wire.WireError(wire.one_line(f"the settings conflict: {error}")) from None
    ignored += [f"search.{name}" for name in in_search]
    ignored += [f"selfplay.{name}" for name in in_selfplay]
    return Assignment(
        search, selfplay, sent.openings, sent.book, tuple(map(wire.one_line, ignored))
    )
