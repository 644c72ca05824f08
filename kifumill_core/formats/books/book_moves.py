"""Reading YaneuraOu's text book, `.db`, with its moves, one position at a time.

    #YANEURAOU-DB2016 1.00
    sfen lnsgkgsnl/1r5b1/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL b - 1
    7g7f 3c3d 45 20 310

A move's line holds the move, the expected reply, a score, a depth and a count. Only the spelling
is checked here. A position may be impossible, a move illegal, and a position may come twice.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kifumill_core.formats.packing.archives import Member, content_extension, members
from kifumill_core.formats.text.kifu import NO_MOVE, Fault, plain, quote
from kifumill_core.shogi.notation import move_from_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import decode_lines

EXTENSION = ".db"
HEADER = "#YANEURAOU-DB2016 1.00"

_HEADERS = ("#YANEURAOU-DB", "# NOE:")  # the second gives the number of entries
_COMMENT = re.compile("#|//")
_NO_MOVES = ("none", "resign", "win")
_HAND_ENTRY = re.compile("[0-9]*[^0-9]")
_HAND_ORDER = "RBGSNLPrbgsnlp"
_EMPTY_COLUMNS = re.compile(r"\S+ \S+ (?: \S*|\S+ ) \S*")
"""ShogiHome 1.20 leaves a column empty where others write `none`."""
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}")
_PROGRESS_ENTRIES = 4096


class BookMove(NamedTuple):
    """One move of a position. A number is None where the book gives none."""

    code: int
    """An Apery code in real coordinates, or `NO_MOVE` for `none`, `resign` and `win`."""
    ponder: int = NO_MOVE
    """The expected reply, likewise."""
    score: int | None = None
    """In centipawns, for the side that plays the move."""
    depth: int | None = None
    count: int | None = None  # type: ignore[assignment]  # it hides `tuple.count`
    """How often it is played, beside the other moves. YaneuraOu takes a missing count for 1."""
    comment: str = ""
    """The comments on its line and below it, a line each, without their marks."""


@dataclass(slots=True)
class BookEntry:
    """One `sfen` line and the moves below it, in the file's order."""

    line: int
    sfen: str
    """The board, turn and hands, as `position_key` gives them."""
    ply: int
    """The move number, from 1. It is 0 in a book that does not count moves."""
    moves: list[BookMove] = field(default_factory=list)
    comment: str = ""
    """The comments before its first move. The first entry also has those at the top of the file."""


def position_key(sfen: str) -> str:
    """An SFEN without its move number, and with its hands in the order that YaneuraOu writes."""
    board, turn, hands = sfen.split()[:3]
    return f"{board} {turn} {_ordered_hands(hands)}"


def book_members(path: Path) -> Iterator[Member]:
    """The file itself, unpacked, or the `.db` files in an archive."""
    for member in members(path):
        is_book = member.extension == EXTENSION and member.name.lower() != "thumbs.db"
        if is_book or content_extension(path) is not None:
            yield member


def read_book(path: Path, on_progress: OnProgress = no_progress) -> Iterator[BookEntry | Fault]:
    """The entries of a book, which may be compressed, or of all `.db` files in an archive.

    A fault's place names the file. `on_progress` is told bytes of the file on disk.
    """
    for member in book_members(path):
        size = path.stat().st_size
        for number, found in enumerate(book_entries(decode_lines(member.stream, member.label))):
            if number % _PROGRESS_ENTRIES == 0:
                on_progress(member.bytes_done(), size)
            if isinstance(found, Fault):
                found = Fault(f"{member.label}, {found.place}", found.cause)
            yield found


def book_entries(lines: Iterable[str]) -> Iterator[BookEntry | Fault]:
    """An entry for each position, and a fault for each line that cannot be read.

    The moves below a faulty `sfen` line belong to no position, and are covered by its fault.
    """
    entry, is_whole = BookEntry(0, "", 0), False  # a stand-in, until the first position
    for number, line in enumerate(lines, 1):
        text, comment = _without_comment(line)
        try:
            if "/" in text or text[:4].lower() == "sfen":
                if is_whole:
                    yield entry
                preface = "" if entry.line else entry.comment
                entry, is_whole = BookEntry(number, "", 0, [], preface), False
                entry.sfen, entry.ply = _position(text)
                is_whole = True
            elif text and not entry.line:
                raise KifumillError(f"{quote(text)} comes before the first sfen line")
            elif text:
                entry.moves.append(_move(text, line))
        except KifumillError as error:
            yield Fault(f"line {number}", str(error))
        if comment:
            _add_comment(entry, comment)
    if is_whole:
        yield entry


def _without_comment(line: str) -> tuple[str, str]:
    if line.isascii() and line.isprintable() and "#" not in line and "//" not in line:
        return line.strip(), ""
    if line.lstrip().startswith(_HEADERS):
        return "", ""
    text, *comment = _COMMENT.split(line, maxsplit=1)
    return plain(text), "".join(comment).rstrip()


def _add_comment(entry: BookEntry, comment: str) -> None:
    if entry.moves:
        move = entry.moves[-1]
        entry.moves[-1] = move._replace(comment=f"{move.comment}\n{comment}".lstrip("\n"))
    else:
        entry.comment = f"{entry.comment}\n{comment}".lstrip("\n")


def _position(text: str) -> tuple[str, int]:
    words = text.split()
    if words[0].lower() == "sfen":
        del words[0]
    ply = words[3] if len(words) == 4 else "0"
    if len(words) not in (3, 4) or not (ply.isdecimal() and len(ply) < 10):
        raise KifumillError(f"{quote(text)} is not sfen, a board, a side, hands and a move number")
    return f"{words[0]} {words[1]} {_ordered_hands(words[2])}", int(ply)


@lru_cache(maxsize=4096)
def _ordered_hands(hands: str) -> str:
    entries = _HAND_ENTRY.findall(hands)
    if "".join(entries) != hands:
        return hands
    return "".join(sorted(entries, key=lambda entry: _HAND_ORDER.find(entry[-1])))


def _move(text: str, line: str) -> BookMove:
    words = text.split()
    if len(words) < 5 and "  " in line and _EMPTY_COLUMNS.fullmatch(line):
        words = [word or "none" for word in line.split(" ")]
    move, ponder, score, depth, count, *rest = words + ["none"] * (5 - len(words))
    numbers = _number(score), _number(depth), _number(count)
    return BookMove(_code(move), _code(ponder), *numbers, " ".join(rest))


@lru_cache(maxsize=1 << 14)
def _code(word: str) -> int:
    if word.lower() in _NO_MOVES:
        return NO_MOVE
    try:
        return move_from_usi(word)
    except KifumillError:
        raise KifumillError(f"{quote(word)} is not a move such as 7g7f, or none") from None


@lru_cache(maxsize=1 << 14)
def _number(word: str) -> int | None:
    if word.lower() == "none":
        return None
    if not _NUMBER.fullmatch(word):
        raise KifumillError(f"{quote(word)} is not a whole number, or none")
    return int(word)
