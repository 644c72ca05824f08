"""Parts the lines of a file into game records, and gives each record a parser of its own.

Files are often joined with nothing between them. So a header that follows a game's moves is held
back until the next move shows whether it opens a new game or only interrupts the old one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.system.errors import KifumillError

MOST_LINES = 200_000
MOST_CHARACTERS = 32_000_000
"""Of one record, comments and variations included. They bound the memory that reading takes."""


class Role(Enum):
    """What a line means for where a record ends."""

    HEADER = auto()
    START = auto()  # a header that gives the start position
    PLAY = auto()  # a move or an ending
    SEPARATOR = auto()
    OTHER = auto()


class Line(NamedTuple):
    """A line that is not blank, or one statement of it."""

    number: int
    text: str
    role: Role


class RecordParser(Protocol):
    """Reads one record. Either method raises `KifumillError` for what it cannot read."""

    def feed(self, line: int, text: str) -> None:
        """Take the next line, with its number."""

    def finish(self) -> Kifu | None:
        """The game, or None if the lines held none."""


OpensGame = Callable[[str, Sequence[Line], str], bool]
"""Given a line of play, the lines since and the next line of play: does a new game start?"""


def read_records(
    lines: Iterable[Line], opens_game: OpensGame, new_parser: Callable[[], RecordParser]
) -> Iterator[Kifu | Fault]:
    """Each game of a file, or its first fault. A bad line costs its own record and no other."""
    for record in _split(lines, opens_game):
        parser, number = new_parser(), 0
        try:
            for number, text, _ in record:
                parser.feed(number, text)
            kifu = parser.finish()
        except KifumillError as error:
            yield Fault(f"line {number}", str(error))
        else:
            if kifu is not None:
                yield kifu


def check_size(line: int, lines: int, characters: int) -> None:
    """Refuse the file if the record that has come as far as `line` is too large."""
    if lines > MOST_LINES or characters > MOST_CHARACTERS:
        raise KifumillError(
            f"the record that reaches line {line} is over the limit of {MOST_LINES:,} lines or "
            f"{MOST_CHARACTERS:,} characters: check the file's extension"
        )


def _split(lines: Iterable[Line], opens_game: OpensGame) -> Iterator[list[Line]]:
    record: list[Line] = []
    held: list[Line] = []
    last_play, characters = "", 0
    for line in lines:
        if line.role is Role.SEPARATOR:
            yield from _close(record, held)
            record, held, last_play, characters = [], [], "", 0
        elif line.role is Role.PLAY:
            if held and opens_game(last_play, held, line.text):
                yield record
                record, characters = [], sum(len(each.text) for each in held)
            record += [*held, line]
            held, last_play = [], line.text
        elif held or (last_play and line.role is not Role.OTHER):
            held.append(line)
        else:
            record.append(line)
        characters += len(line.text)
        check_size(line.number, len(record) + len(held), characters)
    yield from _close(record, held)


def _close(record: list[Line], held: list[Line]) -> list[list[Line]]:
    """Headers that no move follows belong to the game above, unless they give a position."""
    return [record, held] if any(line.role is Role.START for line in held) else [record + held]
