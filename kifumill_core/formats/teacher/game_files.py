"""Binary files of games that lie back to back, as in hcpe3 and YaneuraOu's .pack.

Nothing marks where a game starts, so after damage the rest cannot be found. This module tells
damage from a file that is only cut short, and from one bad game among sound ones.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import BinaryIO, NamedTuple

import numpy as np

from kifumill_core.formats.imported import (
    NO_POSITION,
    BinaryFindings,
    Findings,
    ImportedGame,
    Skip,
    Truncation,
    Unread,
)
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES, decode_positions
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import GOLD, LAST_SQUARE

_MOST_DOUBTFUL = 10
_BLOCK = 1 << 20
_ORIGINS, _TARGETS = np.divmod(np.arange(1 << 16) % PROMOTES, 128)
IS_MOVE = (_TARGETS <= LAST_SQUARE) & (_ORIGINS <= DROP + GOLD) & (_ORIGINS != _TARGETS)
"""By 16-bit code: whether it is a well-formed Apery move, legal or not."""
IS_MOVE[2 * PROMOTES :] = False


class DamageError(Exception):
    """The bytes cannot be a game of this format."""


Take = Callable[[int], bytes]
"""Gives the next so many bytes, or raises EOFError."""


class GameFormat(NamedTuple):
    """What is particular to one such format."""

    consume: Callable[[Take], None]
    """Takes exactly one game's bytes, or raises `DamageError`."""
    could_begin: Callable[[bytes], bool]
    """Whether the bytes with which a file ends look like the beginning of a game."""
    examine: Callable[[bytes, str, float], Findings]
    """From a game's bytes, its place for messages and the score scale."""


def read_game_file(layout: GameFormat, file: BinaryIO, scale: float, skip: Skip) -> BinaryFindings:
    """Each game or its faults. The last finding may be a `Truncation` or an `Unread`."""
    doubtful: list[Fault] = []  # starts that are no position: bad games, or the first of damage
    offset = trusted = sound = 0  # bytes: read; before `doubtful`; up to the last legal game
    for number in count(1):
        data, error = _next_game(layout, file)
        if not data:
            yield from doubtful
            return
        if isinstance(error, EOFError) and not doubtful and layout.could_begin(data):
            kept = f"the {number - 1:,} whole games before it are kept"
            yield Truncation(f"record {number}", f"the file is truncated inside this game; {kept}")
            return
        if error or len(doubtful) == _MOST_DOUBTFUL:
            yield Unread(number - len(doubtful), trusted, sound_bytes=sound)
            return
        offset += len(data)
        if number <= skip.records or offset <= skip.size:
            trusted = sound = offset
            continue
        findings = list(layout.examine(data, f"record {number}", scale))
        if findings == [lost := Fault(f"record {number}", NO_POSITION)]:
            doubtful.append(lost)
            continue
        yield from doubtful
        doubtful, trusted = [], offset
        for found in findings:
            if isinstance(found, ImportedGame):
                found, sound = found._replace(record=number), offset
            yield found


def split_game_file(layout: GameFormat, file: BinaryIO) -> Iterator[bytes]:
    """All the file's bytes: a game at a time while that is possible, then in blocks."""
    error = None
    while not error:
        data, error = _next_game(layout, file)
        yield data
    yield from iter(partial(file.read, _BLOCK), b"")


def start_sfen(packed: bytes, move_number: int = 1) -> str:
    """The SFEN of the HCP that `packed` starts with. Empty if that is no position."""
    position = np.frombuffer(packed, np.uint8, POSITION_BYTES)
    return decode_positions(HCP, position[None], move_number).sfens[0]


def _next_game(layout: GameFormat, file: BinaryIO) -> tuple[bytes, Exception | None]:
    """The bytes that were taken, and why they are no whole game."""
    parts: list[bytes] = []

    def take(size: int) -> bytes:
        parts.append(part := file.read(size))
        if len(part) < size:
            raise EOFError
        return part

    try:
        layout.consume(take)
    except (EOFError, DamageError) as error:
        return b"".join(parts), error
    return b"".join(parts), None
