"""A game as a text record tells it, before the rules have had their say."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

Claim = Literal[
    "none",
    "resign",  # by the side to move, which is also the one that is mated or declares
    "mate",
    "declaration",
    "repetition",
    "move_limit",
    "draw",
    "black",  # won, and the record does not say how
    "white",
    "foul",
    "aborted",  # by the clock or the connection
    "interrupted",  # 中断, which GUIs also add to a game that has ended
]
NO_MOVE = 0
_UNSEEN = re.compile(r"\u200b|\x1b\[[0-?]*[@-~]|\x1b\(B")


class Fault(NamedTuple):
    """Something wrong with one record of a file."""

    place: str
    """Such as "line 12" or "record 3", counted from 1."""
    cause: str


class Visits(NamedTuple):
    """How a search spread its visits over the moves of one position."""

    codes: list[int]
    counts: list[int]
    """In step with `codes`, and above zero."""


@dataclass
class Kifu:
    """One game's main line. Plies count from 0, and moves are Apery codes that may be illegal."""

    line: int = 0
    """Where the start position is given."""
    start_sfen: str = START_SFEN
    moves: list[int] = field(default_factory=list)
    move_lines: list[int] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    """By ply: the evaluation of the engine that played the move, from Black's side."""
    claim: Claim = "none"
    analysis: dict[int, float] = field(default_factory=dict)
    """By ply: an evaluation that was added afterwards, from Black's side. -1 is the start's."""
    values: dict[int, float] = field(default_factory=dict)
    """By ply: the mover's chance to win, where the record gives it in place of a score."""
    visits: dict[int, Visits] = field(default_factory=dict)
    move_limit: int = 0
    """The plies after which the record's own header calls a draw, or 0."""
    bad_move: str = ""
    """What is wrong with the first move that has no code. From it on, `moves` holds `NO_MOVE`."""
    garbled_scores: dict[int, int] = field(default_factory=dict)
    """By ply: the line of a comment that seems to hold a score, but whose bytes were misread."""

    def add_move(self, code: int, line: int) -> None:
        """Raises KifumillError after an ending."""
        if self.claim != "none":
            raise KifumillError("a move follows the end of the game: remove one of the two")
        self.moves.append(code)
        self.move_lines.append(line)

    def end(self, claim: Claim) -> None:
        """The first ending stands, except that servers log some broken games as resignations."""
        if self.claim == "none" or claim in ("aborted", "foul"):
            self.claim = claim

    def set_move_limit(self, text: str) -> None:
        """Take a header's value. One that is no number, such as なし, sets no limit."""
        if number := re.match(r"\s*([0-9]{1,9})", text):
            self.move_limit = int(number[1])


def plain_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each made `plain`, with their numbers from 1."""
    for number, line in enumerate(lines, 1):
        if text := plain(line):
            yield number, text


def plain(line: str) -> str:
    """The line with its full-width letters, digits and spaces made ASCII, and its ends trimmed.

    It loses what cannot be seen: zero-width spaces, and the colour codes of a terminal.
    """
    return _UNSEEN.sub("", unicodedata.normalize("NFKC", line)).strip()


def replay(kifu: Kifu) -> tuple[Position | None, Fault | None]:
    """Play as far as the rules allow. The position is None if even the start is impossible."""
    try:
        position = Position(kifu.start_sfen)
    except KifumillError as error:
        return None, Fault(f"line {kifu.line}", str(error))
    for ply, code in enumerate(kifu.moves):
        try:
            position.push_code(code)
        except KifumillError:
            outcome = position.outcome()
            why = f"follows the game's end by {outcome.ending}" if outcome else "is illegal"
            cause = f"move {ply + 1}, {move_to_usi(code)}, {why}"
            if code == NO_MOVE and kifu.bad_move:
                cause = f"move {ply + 1} {why}" if outcome else f"move {ply + 1}, {kifu.bad_move}"
            return position, Fault(f"line {kifu.move_lines[ply]}", cause)
    return position, None


def quote(text: str) -> str:
    """A user's text, short and harmless enough for a one-line message."""
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
