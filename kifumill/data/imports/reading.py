"""One file's findings from the place where its new games begin, and those games as batches."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import Findings, ImportedGame, Skip
from kifumill_core.formats.packing.archives import CutShortError, Member
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifus
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import (
    encode_game_batch,
    encode_single_positions,
    group_games,
)
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.store.sources import Part

_BUFFER = 1 << 18
_RECORD_DIGITS = 12  # a game's id is its record's number, then the start of its file's digest


class MemberBytes(io.RawIOBase):
    """A member up to `limit` bytes, or up to where its packing is cut short.

    A file is read twice, and the limit hides from the second pass what was appended meanwhile.
    """

    def __init__(self, member: Member, on_read: Callable[[int], None], limit: int | None) -> None:
        self.size = 0
        """The bytes given so far."""
        self.cut_short = False
        self._member, self._on_read, self._limit = member, on_read, limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: None if self._limit is None else self._limit - self.size]
        try:
            size = self._member.stream.readinto1(room) if room else 0
        except CutShortError:
            size, self.cut_short = 0, True
        self.size += size
        self._on_read(self._member.bytes_done())
        return size

    def buffered(self) -> io.BufferedReader:
        """As the readers take it."""
        return io.BufferedReader(self, _BUFFER)


def text_findings(extension: str, lines: Iterable[str], scale: float, skip: Skip) -> Findings:
    """The games and faults of a text, bar those that its first `skip.size` lines already held.

    The record in which those lines end is new if it has gained moves or a result since.
    """
    read = TEXT_READERS[extension]
    earlier: Iterator[Kifu | Fault] = iter(())
    if skip.size:
        lines, again = tee(lines)
        earlier = read(islice(again, skip.size))
        del again  # or `tee` would keep every later line for it
    for number, record in enumerate(read(lines), 1):
        if _story(record) != _story(next(earlier, None)) and number > skip.records:
            for found in from_kifus(iter([record]), scale):
                yield found._replace(record=number) if isinstance(found, ImportedGame) else found


def _story(record: Kifu | Fault | None) -> object:
    return (record.start_sfen, record.moves, record.claim) if isinstance(record, Kifu) else record


def parts_of(
    found: Iterable[ImportedGame | SinglePositions], key: str, name: str
) -> Iterator[Part]:
    """The games of the file with this digest and name, encoded."""
    kind: Any
    for in_bulk, kind in groupby(found, lambda each: isinstance(each, SinglePositions)):
        if in_bulk:
            yield from (_positions_part(positions, key, name) for positions in kind)
        else:
            games = (each.game(_game_id(each.record, key), name) for each in kind)
            yield from map(_games_part, group_games(games))


def _games_part(games: list[Game]) -> Part:
    records = [int(game.id[:_RECORD_DIGITS], 16) for game in games]
    return Part(records, encode_game_batch(games), lambda first: encode_game_batch(games[first:]))


def _positions_part(positions: SinglePositions, key: str, name: str) -> Part:
    def encode_from(first: int) -> bytes:
        rest = positions.without_first(first)
        return encode_single_positions(rest, _game_ids(rest.records, key), name)

    return Part(positions.records.data, encode_from(0), encode_from)


def _game_id(record: int, key: str) -> str:
    return f"{record:0{_RECORD_DIGITS}x}{key}"[:32]


def _game_ids(records: NDArray[np.int64], key: str) -> NDArray[np.uint8]:
    """`_game_id` in bulk, as (n, 16) bytes."""
    ids = np.tile(np.frombuffer(bytes.fromhex(_game_id(0, key)), np.uint8), (len(records), 1))
    width = _RECORD_DIGITS // 2
    ids[:, :width] = records.astype(">u8").view(np.uint8).reshape(-1, 8)[:, -width:]
    return ids
