"""Reads any sources in blocks of positions, and names and counts their bad records."""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from kifumill.data.positions.identity import identities_of
from kifumill.data.positions.kinds import Kind
from kifumill.data.positions.scales import Scales
from kifumill.data.positions.sources import Source
from kifumill.data.positions.text_games import kifu_plies
from kifumill_core.formats.imported import MinorFault
from kifumill_core.formats.packing.archives import Member, UnreadableError
from kifumill_core.formats.scores import rescaled
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.files import MemberFinder
from kifumill_core.formats.teacher.game_files import GameFormat
from kifumill_core.formats.teacher.huffman import Bytes, Codec, Words, encode_boards, transcode
from kifumill_core.formats.teacher.plies import Flags, Plies, game_plies, record_plies
from kifumill_core.formats.teacher.records import NO_WINNER, Moves, PositionFormat, Records
from kifumill_core.formats.teacher.screening import CAUSES, NO_RESULT, SOUND, UNREADABLE, judge
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import decode_lines

BLOCK_POSITIONS = 4096
FAULTS_NAMED = 10

log = logging.getLogger(__name__)


class Place(msgspec.Struct, frozen=True):
    """Where reading goes on."""

    source: int = 0
    """Its index."""
    records: int = 0
    """How many of that source's are done. A game is one record."""
    offset: int = 0
    """The bytes that those take in a binary source."""


class Reading(NamedTuple):
    """How a job reads its sources."""

    target: Kind
    """Positions get its packing, and only what it holds of a record is checked."""
    scales: Scales
    copies: Callable[[Source], bool]
    """Whether a source's single positions are taken as they are, with no check by the rules."""
    uses_moves: bool = False
    """Whether moves are checked even if the target has none."""
    last_game: Callable[[PositionFormat, Records], int] | None = None
    """Gives where the last game of some records begins, so that no block ends inside a game."""
    is_quiet: bool = False
    """For a pass whose faults another pass names."""


class Singles(NamedTuple):
    """A file's own records of single positions."""

    format: PositionFormat
    records: Records


@dataclass(eq=False)
class Block:
    """n positions of one source. What only some jobs need is worked out when it is asked for."""

    source: Source
    end: Place
    codec: Codec
    positions: Bytes
    """(n, 32 or more): each row begins with a position in that codec."""
    sound: Flags
    """(n,). Bad single positions stay in the block, and bad games do not."""
    content: Singles | Plies

    @cached_property
    def identities(self) -> Words:
        return identities_of(self.codec, self.positions)

    @cached_property
    def plies(self) -> Plies:
        if isinstance(self.content, Plies):
            return self.content
        known, records = self.content
        return record_plies(known, records, self.positions, _moves(self.source, known, records))

    def records_as(self, known: PositionFormat) -> Records | None:
        """The file's own records, if they have that format."""
        content = self.content
        return content.records if isinstance(content, Singles) and content.format is known else None


def _moves(source: Source, known: PositionFormat, records: Records) -> Moves:
    return np.zeros(len(records), np.uint16) if source.head.is_dual_label else known.moves(records)


class Reader:
    """Whenever it gives a block, `counts` covers all up to that block's end.

    It counts the `records` of the files, the positions `read`, the `damaged` records, which are
    one position each among those read, and the `unread_bytes` that follow damage.
    """

    def __init__(self, sources: Sequence[Source], reading: Reading, counts: Counter[str]) -> None:
        self._sources, self._reading, self._counts = sources, reading, counts
        self._codec, self._named = reading.target.codec, counts["damaged"]

    def blocks(self, start: Place, on_progress: OnProgress = no_progress) -> Iterator[Block]:
        """All from `start` on. Progress is in bytes on the disk."""
        finder, sources = MemberFinder(), self._sources
        before, total = {}, 0
        for source in sources:
            if source.path not in before:
                before[source.path], total = total, total + source.origin.stamp.size
        for index in range(start.source, len(sources)):
            source, place = sources[index], start if index == start.source else Place(index)
            member = finder.open(source.path, source.member)
            for block in self._member_blocks(source, member, place):
                self._counts["read"] += int(np.count_nonzero(block.sound))
                yield block
                on_progress(before[source.path] + member.bytes_done(), total)
            source.check_unchanged()

    def _member_blocks(self, source: Source, member: Member, place: Place) -> Iterator[Block]:
        known = source.kind.binary
        if isinstance(known, PositionFormat):
            return self._records(source, known, _skipped(member.stream, place.offset), place)
        if isinstance(known, GameFormat):
            return self._games(source, known, _skipped(member.stream, place.offset), place)
        return self._texts(source, member, place)

    def _records(
        self, source: Source, known: PositionFormat, stream: io.BufferedReader, place: Place
    ) -> Iterator[Block]:
        size, data, last_game = known.record_bytes, np.zeros(0, np.uint8), self._reading.last_game
        while len(data := _topped_up(data, stream, BLOCK_POSITIONS * size)) >= size:
            records = data[: len(data) // size * size].view(known.layout)
            if last_game and len(records) == BLOCK_POSITIONS:
                records = records[: last_game(known, records) or None]
            data = data[records.nbytes :]
            end = self._advance(place, len(records), records.nbytes)
            block, verdicts = self._checked(source, known, records, end)
            for index in self._count_bad(~block.sound):
                cause = known.cause(records[index : index + 1], verdicts[index])
                self._name(source, Fault(f"record {place.records + index + 1}", cause))
            self._rescale(block, records)
            yield block
            place = end
        if len(data):
            self._note_rest(source, Remainder(len(data), truncated=True))

    def _checked(
        self, source: Source, known: PositionFormat, records: Records, end: Place
    ) -> tuple[Block, Bytes]:
        """The block, and a verdict on each record."""
        reading, rows, codec = self._reading, known.rows(records), self._codec
        if reading.copies(source):
            positions = rows if known.codec is codec else transcode(known.codec, codec, rows)
            identities = identities_of(codec, positions)
            block = Block(
                source, end, codec, positions, identities[:, -1] != 0, Singles(known, records)
            )
            block.identities = identities
            return block, np.full(len(records), UNREADABLE, np.uint8)
        uses_moves = known.has("move") and (reading.target.has_moves or reading.uses_moves)
        moves = _moves(source, known, records) if uses_moves else None
        verdicts, boards, _ = judge(known.codec, rows, moves, plays=False)
        if known.has_labels and reading.target.has_labels:
            verdicts[(verdicts == SOUND) & (known.winners(records) == NO_WINNER)] = NO_RESULT
        sound = verdicts == SOUND
        positions = rows if known.codec is codec else encode_boards(codec, boards, sound)
        return Block(source, end, codec, positions, sound, Singles(known, records)), verdicts

    def _rescale(self, block: Block, records: Records) -> None:
        source, factor = block.source, self._reading.scales.factors[block.end.source]
        if factor != 1 and source.kind.has_labels:
            for field in ("score", "move") if source.head.is_dual_label else ("score",):
                scores = records[field].view("<i2")
                scores[:] = rescaled(scores, factor)

    def _games(
        self, source: Source, known: GameFormat, stream: io.BufferedReader, place: Place
    ) -> Iterator[Block]:
        factor = self._reading.scales.factors[place.source]
        for games in known.blocks(stream, BLOCK_POSITIONS):
            if isinstance(games, Remainder):
                self._note_rest(source, games)
                return
            verdicts, plies = game_plies(known, games, self._codec)
            for index in self._count_bad((verdicts != SOUND) | (games.plies == 0)):
                cause = CAUSES.get(int(verdicts[index]), "the game has no moves")
                self._name(source, Fault(f"record {place.records + index + 1}", cause))
            place = self._advance(place, len(verdicts), len(games.data))
            yield self._block(source, place, plies._replace(scores=rescaled(plies.scores, factor)))

    def _texts(self, source: Source, member: Member, place: Place) -> Iterator[Block]:
        games: list[Plies] = []
        scales, positions = self._reading.scales, 0
        factor = scales.factors[place.source]
        for record in islice(self._kifus(source, member), place.records, None):
            place = self._advance(place, 1, 0)
            findings: Iterator[Plies | Fault] = (
                kifu_plies(record, source.kind, self._codec, scales.scale, factor)
                if isinstance(record, Kifu)
                else iter([record])
            )
            for found in findings:
                if isinstance(found, Plies):
                    games.append(found)
                    positions += len(found.moves)
                    continue
                if not isinstance(found, MinorFault):
                    self._counts.update(["read", "damaged"])
                self._name(source, found)
            if positions >= BLOCK_POSITIONS:
                yield self._block(source, place, Plies.join(games))
                games, positions = [], 0
        if games:
            yield self._block(source, place, Plies.join(games))

    def _kifus(self, source: Source, member: Member) -> Iterator[Kifu | Fault]:
        """A text that cannot be read on ends in a fault, so that it does not stop the others."""
        lines, found = decode_lines(member.stream, source.label, self._reading.is_quiet), False
        try:
            for record in TEXT_READERS[member.extension](lines):
                found = True
                yield record
        except UnreadableError:
            raise
        except KifumillError as error:
            self._counts["unread_files"] += 1
            yield Fault("the rest", str(error))
        else:
            if not found:
                yield Fault("line 1", "the file holds no game")

    def _block(self, source: Source, end: Place, plies: Plies) -> Block:
        sound = np.ones(len(plies.moves), np.bool_)
        return Block(source, end, self._codec, plies.positions, sound, plies)

    def _advance(self, place: Place, records: int, size: int) -> Place:
        self._counts["records"] += records
        return Place(place.source, place.records + records, place.offset + size)

    def _count_bad(self, bad: Flags) -> list[int]:
        """Gives the indices of those that `_name` will still log."""
        indices = np.flatnonzero(bad)
        self._counts.update(read=len(indices), damaged=len(indices))
        return indices[: max(0, FAULTS_NAMED + 1 - self._named)].tolist()

    def _name(self, source: Source, fault: Fault) -> None:
        self._named += 1
        if self._reading.is_quiet:
            return
        if self._named <= FAULTS_NAMED:
            fate = "" if isinstance(fault, MinorFault) else "; left out"
            log.warning("%s, %s: %s%s", source.label, fault.place, fault.cause, fate)
        elif self._named == FAULTS_NAMED + 1:
            log.warning("there are more faults, which are not named")

    def _note_rest(self, source: Source, rest: Remainder) -> None:
        if rest.truncated:
            message = "%s is truncated: its last %s bytes are no whole record, and are left out"
        else:
            message = "%s is damaged, so that no game can be found in its last %s bytes"
            self._counts["unread_files"] += 1
        self._counts["unread_bytes"] += rest.size
        if not self._reading.is_quiet:
            log.warning(message, source.label, f"{rest.size:,}")


def _topped_up(data: Bytes, stream: io.BufferedReader, size: int) -> Bytes:
    """A new array of `data` and what follows it, of `size` bytes unless the stream ends."""
    more = np.empty(size, np.uint8)
    more[: len(data)] = data
    return more[: len(data) + stream.readinto(more[len(data) :].data)]


def _skipped(stream: io.BufferedReader, size: int) -> io.BufferedReader:
    if stream.seekable():
        stream.seek(size, os.SEEK_CUR)
        return stream
    while size and (data := stream.read(min(size, 1 << 20))):
        size -= len(data)
    return stream
