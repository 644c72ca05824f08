"""Reading, checking and writing any format whose records have one size and hold one position.

A dual-label file has a second score in place of each move. Its records are read as having no move.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import (
    NO_POSITION,
    BinaryFindings,
    MinorFault,
    Skip,
    Truncation,
    Unread,
    result_code,
)
from kifumill_core.formats.scores import (
    CERTAIN,
    exact_scores,
    game_scores,
    to_scores,
    to_values,
    yaneuraou_mates,
)
from kifumill_core.formats.teacher import screening
from kifumill_core.formats.teacher.base import TeacherFormat, Writer
from kifumill_core.formats.teacher.huffman import POSITION_BYTES, Bytes, Codec, encode_positions
from kifumill_core.formats.teacher.screening import (
    IMPOSSIBLE,
    IS_MOVE,
    MATES,
    NO_RESULT,
    UNREADABLE,
    Verdicts,
)
from kifumill_core.formats.text.kifu import Fault, Kifu, replay
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import MAX_GAMES
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

POSITION_FIELD = ("position", "u1", POSITION_BYTES)
DUAL_LABEL = "the file has second scores in place of moves, so only its first scores are read"
NO_WINNER = 3
"""Stands for a result code that is neither a draw (0), Black's win (1) nor White's (2)."""
TRIAL_RECORDS = 1024
"""So many of a file's first records decide whether its moves can be trusted."""
FEW = 10
"""Up to this many bad records prove nothing about a whole file."""
_MALFORMED_MOVE = 1 << 15
_NOT_MOVES = [NO_MOVE, 129, 258, 387]  # engines write these for a pass, resigning and declaring

Records = NDArray[Any]
"""(n,) of a format's `layout`."""
Moves = NDArray[np.uint16]


class Checked(NamedTuple):
    """n records in our terms. Only `verdicts` means anything for a bad one."""

    verdicts: Bytes
    """(n,), as in `screening`. A record is sound if its verdict is at most `MATES`."""
    boards: Boards
    """(n,), each turned to face its side to move."""
    moves: Moves
    """(n,): Apery codes in real coordinates, or 0 for none."""
    values: NDArray[np.float32]
    """(n,): the chance that the side to move wins, or NaN."""
    winners: Bytes
    """(n,): 0 for a draw, 1 for Black and 2 for White. A move that mates overrules the record."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PositionFormat(TeacherFormat):
    """A new format of this kind needs no code but an instance of this class."""

    layout: np.dtype[Any]
    """It begins with `POSITION_FIELD`, and may have these in any order: `score` (i16), `move`
    (u16), `result` (a byte), and `ply` for the move number. Any other field is written as zeros."""
    codec: Codec
    """How the position is packed."""
    encode_moves: Callable[[Moves], Moves] = np.copy
    """From Apery codes to the format's own. Reading uses the inverse."""
    result_codes: tuple[int, int, int] = (0, 1, 2)
    """For a draw, Black's win and White's. With `result_is_for_mover`: a draw, a win and a loss."""
    result_is_for_mover: bool = False
    result_flags: int = 0
    """The bits of `result` that say something else."""

    @property
    def record_bytes(self) -> int:
        return self.layout.itemsize

    @property
    def has_labels(self) -> bool:
        return self.has("score") and self.has("result")

    @property
    def writer(self) -> Writer:
        return self.write

    def has(self, field: str) -> bool:
        return field in (self.layout.names or ())

    def offset(self, field: str) -> int:
        """In bytes from the start of a record. 0 if the format lacks that field."""
        fields = self.layout.fields
        return fields[field][1] if fields and field in fields else 0

    def whole_records(self, data: bytes) -> Records:
        return np.frombuffer(data, self.layout, len(data) // self.record_bytes)

    def write(self, game: Game, start: Setup, scale: float | None = None) -> bytes:
        """A record for each ply that is for training. `start` is the game's own start."""
        plies = np.flatnonzero(game.full_search)
        records = np.zeros(len(plies), self.layout)
        records["position"] = encode_positions(self.codec, start, game.move_codes)[plies]
        if self.has("score"):
            records["score"] = self._scores(game, plies, scale or self.scale)
        if self.has("move"):
            records["move"] = self.encode_moves(game.move_codes[plies])
        if self.has("ply"):
            records["ply"] = np.minimum(plies + start.move_number, np.iinfo(self.layout["ply"]).max)
        if self.has("result"):
            self.set_winners(records, np.full(len(plies), result_code(game)))
        return records.tobytes()

    def set_winners(self, records: Records, winners: NDArray[Any]) -> None:
        """`winners` is (n,): 0 for a draw, 1 for Black, 2 for White. Set the positions first."""
        records["result"] = np.take(self.result_codes, self._other_view(winners, records))

    def _scores(self, game: Game, plies: NDArray[np.intp], scale: float) -> NDArray[np.int16]:
        exact = game.exact_scores
        convert = game_scores if len(plies) > 1 else to_scores
        scores = convert(game.search_values[plies], scale, None if exact is None else exact[plies])
        if self.counts_mate_plies and (mates := np.abs(scores) == CERTAIN).any():
            scores[mates] = np.sign(scores[mates]) * yaneuraou_mates(game)[plies[mates]]
        return scores

    def _other_view(self, results: NDArray[Any], records: Records) -> NDArray[Any]:
        """Turns winners into indices of `result_codes`, and those back into winners."""
        if not self.result_is_for_mover:
            return results
        white_moves = records["position"][:, 0] & 1
        views = np.array([0, 1, 2, NO_WINNER, 0, 2, 1, NO_WINNER], np.uint8)
        return views.take(4 * white_moves + results)

    def winners(self, records: Records) -> Bytes:
        """(n,): 0 for a draw, 1 for Black, 2 for White, or `NO_WINNER`."""
        turns = (records["position"][:, 0] & 1).astype(np.uint16)
        return self._winners.take(turns << 8 | records["result"].astype(np.uint8))

    @cached_property
    def _winners(self) -> Bytes:
        """(512,), by 256 x the side to move + the result's byte."""
        records = np.zeros(512, self.layout)
        records["position"][:, 0], records["result"] = np.divmod(np.arange(512), 256)
        codes = records["result"].astype(np.int64) & ~self.result_flags
        results = np.select([codes == code for code in self.result_codes], [0, 1, 2], NO_WINNER)
        return self._other_view(results, records).astype(np.uint8)

    def moves(self, records: Records) -> Moves:
        """(n,): Apery codes, 0 for no move, or an illegal code for what is no move's code."""
        if not self.has("move"):
            return np.zeros(len(records), np.uint16)
        return self._apery_codes.take(records["move"])

    @cached_property
    def _apery_codes(self) -> Moves:
        """(65536,), by the format's own code."""
        table = np.full(1 << 16, _MALFORMED_MOVE, np.uint16)
        codes = np.flatnonzero(IS_MOVE).astype(np.uint16)
        table[self.encode_moves(codes)], table[_NOT_MOVES] = codes, NO_MOVE
        return table

    def rows(self, records: Records) -> Bytes:
        """(n, record_bytes): the records' bytes, as kernels take them."""
        return records.view(np.uint8).reshape(-1, self.record_bytes)

    def judge(self, records: Records, moves: Moves | None = None) -> Verdicts:
        """Check the positions by the rules, and the moves too if they are given."""
        return screening.judge(self.codec, self.rows(records), moves)

    def check(self, records: Records, scale: float, dual_label: bool = False) -> Checked:
        """Check all that is learned from: positions, moves and results."""
        moves = np.zeros(len(records), np.uint16) if dual_label else self.moves(records)
        verdicts, boards, follows = self.judge(records, moves)
        winners = self.winners(records)
        verdicts[(winners == NO_WINNER) & (verdicts != UNREADABLE)] = NO_RESULT
        mates = verdicts == MATES
        winners[mates] = 1 + boards["turn"][mates]
        return Checked(verdicts, boards, moves, _values(records["score"], follows, scale), winners)

    def move_numbers(self, records: Records) -> list[int] | int:
        """1 where a record has none."""
        return np.maximum(records["ply"], 1).tolist() if self.has("ply") else 1

    def sfen(self, data: bytes) -> str:
        """The SFEN of one record. Empty if its bytes are no position."""
        record = self.whole_records(data)
        return screening.decode_sfens(self.codec, self.rows(record), self.move_numbers(record))[0]

    def count_unreadable(self, head: bytes) -> tuple[int, int]:
        verdicts = self.judge(self.whole_records(head)).verdicts
        return int(np.count_nonzero(verdicts == UNREADABLE)), len(verdicts)

    def holds_moves(self, sample: Records) -> bool:
        """Whether most of the records that have a position also have a legal move in it."""
        moves = self.moves(sample)
        legal = (self.judge(sample, moves).verdicts <= MATES) & (moves != NO_MOVE)
        return bool(2 * legal.sum() > (self.judge(sample).verdicts <= MATES).sum())

    def is_dual_label(self, sample: Records) -> bool:
        """Whether a file's first records have second scores where their moves should be.

        Moves in an older encoding are illegal too, but do not rise and fall with the scores.
        """
        if not self.has("move") or len(sample := sample[:TRIAL_RECORDS]) <= FEW:
            return False
        first, second = (sample[name].view("<i2").clip(-2000, 2000) for name in ("score", "move"))
        if not (np.ptp(first) and np.ptp(second) and np.corrcoef(first, second)[0, 1] > 0.5):
            return False
        return not self.holds_moves(sample)

    def read(self, file: BinaryIO, scale: float, skip: Skip) -> BinaryFindings:
        """The legal records come in bulk, as `SinglePositions`."""
        first, skipped, dual_label = 1, max(skip.records, skip.size // self.record_bytes), False
        for chunk, rest in self._chunks(file):
            if first == 1 and (dual_label := self.is_dual_label(chunk)):
                yield MinorFault("record 1", DUAL_LABEL)
            start = max(0, skipped + 1 - first)
            if start < len(chunk):
                yield from self._findings(chunk[start:], first + start, scale, dual_label)
            first += len(chunk)
            if rest:
                cause = f"the file is truncated, {rest} bytes into this record"
                yield Truncation(f"record {first}", cause)

    def _chunks(self, file: BinaryIO) -> Iterator[tuple[Records, int]]:
        """At most a game batch's worth of records at a time, and the bytes left over at the end.

        Chunks part between two scores that are not 0, so that `_values` sees a whole game.
        """
        data, size = b"", MAX_GAMES * self.record_bytes
        while len(data := data + file.read(size - len(data))) == size:
            chunk = self.whole_records(data)
            scored = chunk["score"] != 0
            places = np.flatnonzero(scored[:-1] & scored[1:])
            end = places[-1] + 1 if len(places) else len(chunk)
            yield chunk[:end], 0
            data = data[end * self.record_bytes :]
        yield self.whole_records(data), len(data) % self.record_bytes

    def _findings(
        self, chunk: Records, first: int, scale: float, dual_label: bool
    ) -> BinaryFindings:
        """`first` is the number of the chunk's first record in the file, from 1."""
        verdicts, boards, moves, values, winners = self.check(chunk, scale, dual_label)
        kept, unnamed = np.flatnonzero(verdicts <= MATES), verdicts > MATES
        for start, end in _unreadable_runs(verdicts):
            unnamed[start:end] = False
            offset = (first + start - 1) * self.record_bytes
            yield Unread(first + start, offset, chunk[start:end].nbytes)
        for index in np.flatnonzero(unnamed).tolist():
            yield Fault(
                f"record {first + index}", self.cause(chunk[index : index + 1], verdicts[index])
            )
        if first == 1:
            trial = verdicts[:TRIAL_RECORDS]
            require_mostly_legal("the file", int(np.count_nonzero(trial > MATES)), len(trial))
        if len(kept) < len(chunk):
            chunk, boards = chunk[kept], boards[kept]
        if len(kept):
            columns = moves[kept], values[kept], winners[kept], verdicts[kept] == MATES
            exact = exact_scores(chunk["score"], scale)
            sfens = screening.sfens_of(boards, self.move_numbers(chunk))
            yield SinglePositions(kept + first, sfens, *columns, exact)

    def cause(self, record: Records, verdict: int) -> str:
        """What is wrong with a (1,) record that has this verdict."""
        if verdict == UNREADABLE:
            return NO_POSITION
        if verdict == NO_RESULT:
            return f"{record['result'][0]} is no result"
        move = NO_MOVE if verdict == IMPOSSIBLE else int(self.moves(record)[0])
        if move == _MALFORMED_MOVE:
            return f"move {record['move'][0]:#06x} is illegal"
        sfen = self.sfen(record.tobytes())
        _, fault = replay(Kifu(0, sfen, [move] if move else [], [0]))
        return fault.cause if fault else "the side to move is already mated"


def require_mostly_legal(label: str, bad: int, records: int) -> None:
    """Refuse to learn from a file whose first records are mostly bad: the rest pass by chance."""
    if bad > max(records // 2, FEW):
        raise KifumillError(
            f"{bad:,} of the first {records:,} records of {label} are illegal, so none is used: "
            "check that its moves are not in an older encoding"
        )


def is_too_damaged(bad: int, records: int) -> bool:
    """Whether a command that rewrites files fails, with its output written, for its bad records."""
    return bad > max(FEW, records / 100)


def _unreadable_runs(verdicts: Bytes) -> list[list[int]]:
    """The starts and ends of long stretches that hold no position, as damage leaves them."""
    edges = np.flatnonzero(np.diff(verdicts == UNREADABLE, prepend=False, append=False))
    runs = edges.reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] > FEW].tolist()


def _values(
    scores: NDArray[np.int16], follows: NDArray[np.bool_], scale: float
) -> NDArray[np.float32]:
    """NaN throughout a game whose scores are all 0. Records that lead to each other are a game.

    A lone 0 among other scores, as in a shuffled file, is a level position.
    """
    values, games = to_values(scores, scale), np.cumsum(~follows)
    scoreless = (np.bincount(games, scores != 0) == 0) & (np.bincount(games) > 1)
    values[scoreless[games] | ~scores.any()] = np.nan
    return values
