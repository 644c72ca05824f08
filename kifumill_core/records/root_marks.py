"""Which start position a game has used up, under `selfplay.opening_order = "once"`.

The mark is the key `opening` of the game's settings, so it stays with the game wherever that goes.
"""

from contextlib import suppress

import msgspec

from kifumill_core.records.game import Game


class RootMark(msgspec.Struct, frozen=True):
    """Root `number`, from 0, of the book whose id is `book`."""

    book: str
    number: int


class _Marked(msgspec.Struct):
    opening: RootMark


def root_mark(game: Game) -> RootMark | None:
    """None unless the game used up a root."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(game.settings, type=_Marked).opening
    return None


def root_number(game: Game, book: str) -> int | None:
    """None unless the game used up a root of this book."""
    mark = root_mark(game) if book in game.settings else None
    return mark.number if mark and mark.book == book else None
