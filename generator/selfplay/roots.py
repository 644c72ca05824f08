"""Where a new game gets its start position: from chance, a list, a book or the trainer."""

import random
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from kifumill_core.formats.books.openings import OpeningBook, require_room
from kifumill_core.records.game import Opening
from kifumill_core.records.root_marks import RootMark
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position
from kifumill_core.store.root_ledger import RootLedger


class Root(NamedTuple):
    """A start position. It has a `mark` if its game uses it up."""

    opening: Opening
    mark: RootMark | None = None


@runtime_checkable
class RootSupply(Protocol):
    """One thread at a time takes from it."""

    def take(self, chance: float) -> Root | None:
        """None if there is none just now. `chance`, from 0 up to 1, is the game's own draw."""


class UsualRoots:
    """The usual start, and then up to `plies` moves that are drawn evenly from the legal ones."""

    def __init__(self, plies: int, max_plies: int) -> None:
        self._plies, self._max_plies = plies, max_plies

    def take(self, chance: float) -> Root:
        plies = int(chance * (self._plies + 1))
        position = wander(Opening(START_SFEN), plies, self._max_plies, random.Random(chance))
        return Root(Opening(START_SFEN, tuple(position.move_codes)))


class ListedRoots:
    """Draws at random from a list."""

    def __init__(self, openings: Sequence[Opening], max_plies: int) -> None:
        check_openings(openings, max_plies)
        self._openings = openings

    def take(self, chance: float) -> Root:
        return Root(self._openings[int(chance * len(self._openings))])


class DrawnRoots:
    """Draws at random from a book, as `ListedRoots` does from the same positions."""

    def __init__(self, book: OpeningBook) -> None:
        self._book = book

    def take(self, chance: float) -> Root:
        return Root(self._book.draw(chance))


class UnusedRoots:
    """Gives each root that `ledger` has as free, in the book's order."""

    def __init__(self, book: OpeningBook, ledger: RootLedger) -> None:
        self._book, self._ledger = book, ledger

    def take(self, chance: float) -> Root | None:
        while spans := self._ledger.take(1):
            if opening := self._book.get(number := spans[0][0]):
                return Root(opening, RootMark(self._book.id, number))
            self._ledger.skip(number)
        return None


def wander(start: Opening, plies: int, max_plies: int, draws: random.Random) -> Position:
    """Play moves that are drawn evenly. It stops short of one that would end the game."""
    position = Position(start.sfen, max_plies)
    for code in start.moves:
        position.push_code(code)
    for _ in range(plies):
        following = position.copy()
        following.push_code(draws.choice(position.legal_codes()))
        if following.outcome():
            break
        position = following
    return position


def check_openings(openings: Sequence[Opening], max_plies: int) -> None:
    """Raise KifumillError if any opening leaves no move to play."""
    require_room(max((len(opening.moves) for opening in openings), default=0), max_plies)
