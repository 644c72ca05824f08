"""Binary files of games that lie back to back, as in hcpe3 and YaneuraOu's .pack.

Nothing marks where a game starts, so after damage the rest cannot be found. This module tells
damage from a file that is only cut short, and from one bad game among sound ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import (
    NO_POSITION,
    BinaryFindings,
    Findings,
    ImportedGame,
    Skip,
    Truncation,
    Unread,
)
from kifumill_core.formats.teacher.base import Remainder, TeacherFormat, Writer
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES, Bytes
from kifumill_core.formats.teacher.screening import UNREADABLE, decode_sfens, judge
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.jit import inline, signed

HEADER = np.dtype(
    [("start", "u1", POSITION_BYTES), ("plies", "<u2"), ("result", "u1"), ("opponent", "u1")]
)
"""What hcpe3 says of a game as a whole. Other formats describe their games in the same terms."""
MOST_PLIES = 1 << 16
"""A game with more has lost its ending."""
_MOST_DOUBTFUL = 10
_BLOCK = 1 << 20
_LEAST_BYTES = 4  # of a game, and of a move

Offsets = NDArray[np.int64]
Walk = Callable[[Bytes, int, Offsets, Offsets], tuple[int, int, bool]]
"""A kernel `walk(data, enough, ends, places)`, which finds the games that `data` begins with.

It stops once the games and their moves are `enough` together. It fills `places` with the offset of
each move, and a row of the (n, 2) `ends` with each whole game's end and the moves so far. It gives
the numbers of whole games and of moves, and whether it stopped at bytes that are no game.
"""


class GameBlock(NamedTuple):
    """n whole games with m moves in all. Offsets are in `data`."""

    data: Bytes
    bounds: Offsets
    """(n + 1,): 0, and then where each game ends."""
    plies: Offsets
    """(n,): how many moves each has."""
    places: Offsets
    """(m,): where each move's u16 Apery code is. Its i16 score follows it."""


def _from_move_one(block: GameBlock) -> NDArray[np.int32]:
    return np.ones(len(block.plies), np.int32)


@dataclass(frozen=True, kw_only=True, eq=False)
class GameFormat(TeacherFormat):
    """A record is a game: a start position, moves with their scores, and a result."""

    walk: Walk
    headers: Callable[[GameBlock], NDArray[Any]]
    """Gives (n,) of `HEADER`."""
    could_begin: Callable[[bytes], bool]
    """Whether the bytes with which a file ends look like the beginning of a game."""
    examine: Callable[[bytes, str, float], Findings]
    """Checks one game by the rules, from its bytes, its place for messages and the score scale."""
    write: Writer | None = None
    first_move_numbers: Callable[[GameBlock], NDArray[np.int32]] = _from_move_one
    """Gives (n,): the move number of each game's start, which is 1 in a format that has none."""
    visits: Callable[[GameBlock], tuple[NDArray[np.uint16], NDArray[np.uint16]]] | None = None
    """Gives each move's (m,) number of candidates, and a row for each of those: code and count."""
    may_lack_result: bool = False
    """Whether a sound game may have none. Otherwise such a header is damaged."""

    @property
    def has_move_numbers(self) -> bool:
        return self.first_move_numbers is not _from_move_one

    @property
    def writer(self) -> Writer | None:
        return self.write

    def blocks(self, file: BinaryIO, enough: int = 4096) -> Iterator[GameBlock | Remainder]:
        """All the file's games, in blocks whose games and moves are about `enough` together."""
        data, ended = np.frombuffer(b"", np.uint8), False
        while len(data) or not ended:
            ends, places, damaged = walk_games(self.walk, data, enough)
            (size, moves), games = ends[-1], len(ends) - 1
            if games + moves < enough and not (ended or damaged):
                more = file.read(max(_BLOCK, len(data)))
                data, ended = np.frombuffer(data.tobytes() + more, np.uint8), not more
            elif games:
                yield GameBlock(data[:size], ends[:, 0], np.diff(ends[:, 1]), places[:moves])
                data = data[size:]
            else:
                rest = sum(map(len, iter(partial(file.read, _BLOCK), b"")))
                yield Remainder(len(data) + rest, not damaged and self.could_begin(data.tobytes()))
                return

    def count_unreadable(self, head: bytes) -> tuple[int, int]:
        """A game without moves is unreadable, and so is all after damage, as one record."""
        ends, places, damaged = walk_games(self.walk, data := np.frombuffer(head, np.uint8))
        block = GameBlock(data, ends[:, 0], np.diff(ends[:, 1]), places)
        verdicts = judge(HCP, self.headers(block)["start"].copy()).verdicts
        unreadable = int(np.count_nonzero((verdicts == UNREADABLE) | (block.plies == 0)))
        damaged = damaged or not self.could_begin(head[block.bounds[-1] :])
        return unreadable + damaged, len(verdicts) + damaged

    def read(self, file: BinaryIO, scale: float, skip: Skip) -> BinaryFindings:
        """Each game or its faults. The last finding may be a `Truncation` or an `Unread`."""
        # Games whose start is no position. They are bad records if a readable game follows them,
        # and otherwise the beginning of damage.
        doubtful: list[Fault] = []
        offset = trusted = sound = 0  # bytes: read; before `doubtful`; up to the last legal game
        for number, data in enumerate(self._games(file), 1):
            if isinstance(data, Remainder) and data.truncated and not doubtful:
                kept = f"the {number - 1:,} whole games before it are kept"
                cause = f"the file is truncated inside this game; {kept}"
                yield Truncation(f"record {number}", cause)
                return
            if isinstance(data, Remainder) or len(doubtful) == _MOST_DOUBTFUL:
                yield Unread(number - len(doubtful), trusted, sound_bytes=sound)
                return
            offset += len(data)
            if number <= skip.records or offset <= skip.size:
                trusted = sound = offset
                continue
            findings = list(self.examine(data, f"record {number}", scale))
            if findings == [lost := Fault(f"record {number}", NO_POSITION)]:
                doubtful.append(lost)
                continue
            yield from doubtful
            doubtful, trusted = [], offset
            for found in findings:
                if isinstance(found, ImportedGame):
                    found, sound = found._replace(record=number), offset
                yield found
        yield from doubtful

    def _games(self, file: BinaryIO) -> Iterator[bytes | Remainder]:
        for block in self.blocks(file):
            if isinstance(block, Remainder):
                yield block
            else:
                yield from (block.data[a:b].tobytes() for a, b in pairwise(block.bounds.tolist()))


def walk_games(walk: Walk, data: Bytes, enough: int = 1 << 30) -> tuple[Offsets, Offsets, bool]:
    """Run a `Walk`. Gives `ends` after a first row of zeros, `places`, and whether it met damage.

    `places` includes the moves of a last game that is not whole. `data` is read-only.
    """
    room = min(len(data) // _LEAST_BYTES, enough + MOST_PLIES) + 1
    ends, places = np.empty((min(room, enough) + 1, 2), np.int64), np.empty(room, np.int64)
    ends[0] = 0
    games, moves, damaged = walk(data, enough, ends[1:], places)
    return ends[: games + 1], places[:moves], damaged


def at_every_byte(data: Bytes, dtype: str) -> NDArray[Any]:
    """A view whose item i is the 16-bit number at byte i, since .pack aligns nothing."""
    return np.ndarray(max(0, len(data) - 1), dtype, data.data, strides=(1,))


def start_sfen(packed: bytes, move_number: int = 1) -> str:
    """The SFEN of the HCP that `packed` starts with. Empty if that is no position."""
    position = np.frombuffer(packed, np.uint8, POSITION_BYTES)
    return decode_sfens(HCP, position[None], move_number)[0]


@inline
def u16_at(data: Bytes, at: int) -> int:
    return signed(data[at]) | signed(data[at + 1]) << 8


@inline
def is_blank(data: Bytes, at: int, size: int) -> bool:
    """Whether so many bytes are all zero, as a failed copy leaves them."""
    end = at + size
    while at < end and not data[at]:
        at += 1
    return at == end
