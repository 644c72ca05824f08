"""One file's findings from the place where its new games begin, and those games as batches."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import BinaryFindings, Findings, ImportedGame, Skip, Unread
from kifumill_core.formats.packing.archives import CutShortError, Member
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifus
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import (
    decode_game_batch,
    encode_game_batch,
    encode_single_positions,
    group_games,
)
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.store.sources import Part
from kifumill_core.system.text import decode_lines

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
        room = len(buffer) if self._limit is None else min(len(buffer), self._limit - self.size)
        try:
            # `readinto1` may read on after it has copied what was buffered, and lose that at a cut.
            data = self._member.stream.read1(room)
        except CutShortError:
            data, self.cut_short = b"", True
        buffer[: len(data)] = data
        self.size += len(data)
        self._on_read(self._member.bytes_done())
        return len(data)

    def buffered(self) -> io.BufferedReader:
        """The same bytes as a buffered stream, which the formats' readers need."""
        return io.BufferedReader(self, _BUFFER)


class Rereading:
    """Reads a member from its start, as often as it is asked to. `scale` is that of its scores."""

    def __init__(self, label: str, extension: str, reopen: Callable[[], MemberBytes]) -> None:
        self.label, self._extension, self._reopen = label, extension, reopen

    def findings(self, scale: float, skip: Skip) -> BinaryFindings:
        """Its games and faults, from the place where `skip` ends."""
        if known := FORMATS.get(self._extension):
            return known.read(self._reopen().buffered(), scale, skip)
        return text_findings(self._extension, self._lines(), scale, skip)

    def games(self, scale: float, skip: Skip) -> Iterator[Game]:
        """Its games from there, exactly as a run would store them."""
        sound = (
            each for each in self.findings(scale, skip) if not isinstance(each, Fault | Unread)
        )
        for part in parts_of(sound, "0" * 64, ""):
            yield from decode_game_batch(part.batch)

    def value_kinds(self) -> set[str]:
        """Which of "scores" and "chances" it holds. Only scores have a scale."""
        if self._extension in FORMATS:
            return {"scores"}
        kinds = set()
        for record in TEXT_READERS[self._extension](self._lines()):
            if isinstance(record, Kifu):
                kinds |= {"scores"} if record.scores or record.analysis else set()
                kinds |= {"chances"} if record.values else set()
        return kinds

    def _lines(self) -> Iterator[str]:
        return decode_lines(self._reopen().buffered(), self.label)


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
