"""Positions in bulk with all that any teacher format says of them: the way between two formats."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import CERTAIN
from kifumill_core.formats.teacher import hcpe3
from kifumill_core.formats.teacher.game_files import HEADER, GameBlock, GameFormat, at_every_byte
from kifumill_core.formats.teacher.huffman import (
    HCP,
    POSITION_BYTES,
    Bytes,
    Codec,
    encode_boards,
)
from kifumill_core.formats.teacher.records import (
    NO_WINNER,
    POSITION_FIELD,
    Moves,
    PositionFormat,
    Records,
)
from kifumill_core.formats.teacher.screening import (
    ILLEGAL_MOVE,
    IS_MOVE,
    NO_RESULT,
    SOUND,
    judge_games,
)
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.packing import Boards, read_board

Flags = NDArray[np.bool_]
Visits = NDArray[np.uint16]
"""(m, 2): a candidate's Apery code, and its count."""

WINNER_BITS = 0b11
"""Of a result byte."""
LARGEST_SCORE = np.iinfo(np.int16).max

ONE_MOVE_GAMES = PositionFormat(
    name="hcpe3",
    extensions=(),
    layout=np.dtype(
        [
            POSITION_FIELD,
            *[("score", "<i2"), ("move", "<u2"), ("candidates", "<u2")],
            *[("result", "u1"), ("opponent", "u1")],
        ]
    ),
    codec=HCP,
    result_codes=(0, 1, 2),
    result_flags=0b11100,
)
"""An hcpe3 game of one move without its visits, so that it has a fixed size. No file has it."""


class Plies(NamedTuple):
    """n positions in the order of a file. The positions of a game lie together."""

    positions: Bytes
    """(n, 32 or more): each row begins with a packed position."""
    moves: Moves
    """(n,): Apery codes in real coordinates, or 0 for none."""
    scores: NDArray[np.float32]
    """(n,): whole numbers for the side to move, or NaN."""
    results: Bytes
    """(n,): hcpe3's result byte. It is 0 for a draw of no known cause, or `NO_WINNER`."""
    opponents: Bytes
    """(n,): hcpe3's byte for the side that another engine played."""
    numbers: NDArray[np.int64]
    """(n,): move numbers. Where they are not known, they count from a game's start, or are 0."""
    is_numbered: Flags
    """(n,): whether the move number is known."""
    begins_game: Flags
    """(n,): False where the move before leads to this position, in the same game."""
    candidates: NDArray[np.uint16]
    """(n,): how many rows of `visits` each has. A move with none is not for training."""
    visits: Visits
    """Where a format has no visit counts, the move that was played has the only visit."""

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """One after another. There is at least one part."""
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    @property
    def winners(self) -> Bytes:
        """(n,): 0 for a draw, 1 for Black, 2 for White, or `NO_WINNER`."""
        return self.results & np.uint8(WINNER_BITS)

    def only(self, kept: Flags) -> "Plies":
        """The kept ones. After each gap, the rest of a game becomes a game of its own."""
        if kept.all():
            return self
        marked = self._replace(begins_game=self.begins_game | ~np.roll(kept, 1))
        columns = [column.compress(kept, axis=0) for column in marked[:-1]]
        return Plies._make([*columns, self.visits.compress(kept.repeat(self.candidates), axis=0)])


def played_visits(moves: Moves) -> tuple[NDArray[np.uint16], Visits]:
    """`Plies.candidates` and `visits`, where the moves that were played are the policy."""
    played = moves[moves != 0]
    return (moves != 0).astype(np.uint16), np.column_stack([played, np.ones_like(played)])


def record_plies(known: PositionFormat, records: Records, positions: Bytes, moves: Moves) -> Plies:
    """Records of single positions. The caller has decoded their moves, and chosen their packing."""
    count = len(records)
    return Plies(
        positions,
        moves,
        records["score"].astype("f4") if known.has("score") else np.full(count, np.nan, "f4"),
        known.winners(records) if known.has("result") else np.full(count, NO_WINNER, np.uint8),
        np.zeros(count, np.uint8),
        records["ply"].astype(np.int64) if known.has("ply") else np.zeros(count, np.int64),
        np.full(count, known.has("ply")),
        np.ones(count, np.bool_),
        *played_visits(moves),
    )


def game_plies(known: GameFormat, block: GameBlock, codec: Codec) -> tuple[Bytes, Plies]:
    """The verdict on each game, as in `screening`, and the positions of the sound games."""
    headers, lengths = known.headers(block), block.plies
    moves = at_every_byte(block.data, "<u2")[block.places]
    scores = at_every_byte(block.data, "<i2")[block.places + 2].astype(np.float32)
    candidates, visits = _policies(known, block, moves)
    scores[(candidates == 0) & (scores == 0)] = np.nan
    games = np.arange(len(lengths)).repeat(lengths)
    verdicts, starts, boards = judge_games(headers["start"], lengths, moves)
    if not (is_move := IS_MOVE[visits[:, 0]]).all():
        spoiled = games.repeat(candidates)[~is_move]
        verdicts[spoiled[verdicts[spoiled] == SOUND]] = ILLEGAL_MOVE
    if not known.may_lack_result:
        verdicts[(verdicts == SOUND) & ~hcpe3.is_result(headers["result"])] = NO_RESULT
    if known.has_move_numbers:
        firsts, is_numbered = known.first_move_numbers(block), np.ones(len(lengths), np.bool_)
    else:
        is_numbered = are_at_start(starts)
        firsts = (is_numbered | (lengths > 1)).astype(np.int32)
    sound, index = verdicts[games] == SOUND, places_within(lengths)
    plies = Plies(
        positions=encode_boards(codec, boards, sound),
        moves=moves,
        scores=scores,
        results=headers["result"][games],
        opponents=headers["opponent"][games],
        numbers=firsts[games] + index,
        is_numbered=is_numbered[games],
        begins_game=index == 0,
        candidates=candidates,
        visits=visits,
    )
    return verdicts, plies.only(sound)


def _policies(known: GameFormat, block: GameBlock, moves: Moves) -> tuple[Moves, Visits]:
    """A move whose visits are all zero loses its candidates, of which dlshogi would make NaNs."""
    if known.visits is None:
        return np.ones_like(moves), np.column_stack([moves, np.ones_like(moves)])
    candidates, visits = known.visits(block)
    if visits[:, 1].all():
        return candidates, visits
    owners = np.arange(len(moves)).repeat(candidates)
    is_searched = np.bincount(owners, visits[:, 1], len(moves)) > 0
    return candidates * is_searched, visits[is_searched[owners]]


def are_at_start(boards: Boards) -> Flags:
    """(n,): whether each board is the usual start position."""
    start, _ = read_board(START_SFEN)
    rows = boards.view(np.uint8).reshape(-1, boards.itemsize)
    return np.asarray((rows == start.view(np.uint8)).all(axis=1))


def places_within(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """0 to n - 1 for each n of `lengths`, one after another."""
    ends = lengths.cumsum(dtype=np.int64)
    return np.arange(ends[-1] if len(ends) else 0) - (ends - lengths).repeat(lengths)


def to_records(known: PositionFormat, plies: Plies) -> Records:
    """The positions must have the format's packing. One with no result is written as a draw."""
    records = np.zeros(len(plies.moves), known.layout)
    records["position"] = plies.positions[:, :POSITION_BYTES]
    if known.has("score"):
        records["score"] = _whole_scores(plies.scores)
    if known.has("move"):
        records["move"] = known.encode_moves(plies.moves)
    if known.has("ply"):
        records["ply"] = np.minimum(plies.numbers, np.iinfo(known.layout["ply"]).max)
    if known is ONE_MOVE_GAMES:
        records["candidates"] = plies.candidates
        records["result"], records["opponent"] = plies.results, plies.opponents
    elif known.has("result"):
        known.set_winners(records, plies.winners % NO_WINNER)
    return records


def _whole_scores(scores: NDArray[np.float32]) -> NDArray[np.int16]:
    """No score becomes 0, and one that needs over 16 bits becomes a mate."""
    fits = (scores >= -LARGEST_SCORE - 1) & (scores <= LARGEST_SCORE)
    if not fits.all():
        scores = np.where(fits, scores, np.nan_to_num(np.sign(scores)) * CERTAIN)
    return scores.astype(np.int16)


def to_hcpe3(records: Records, visits: Visits, begins_game: Flags | None = None) -> Bytes:
    """The bytes of `ONE_MOVE_GAMES` records and their visits, joined into games where they were.

    A game that is too long for dlshogi becomes several, each with the result.
    """
    firsts = np.arange(len(records))
    if begins_game is not None:
        lengths = np.diff(firsts[begins_game], append=len(records))
        firsts = firsts[places_within(lengths) % hcpe3.LONGEST_GAME == 0]
    headers, openers = np.zeros(len(firsts), HEADER), records[firsts]
    headers["start"], headers["opponent"] = openers["position"], openers["opponent"]
    headers["plies"] = np.diff(firsts, append=len(records))
    headers["result"] = np.where(openers["result"], openers["result"], hcpe3.REPETITION)
    moves = np.column_stack([records["move"], records["score"].view("<u2"), records["candidates"]])
    return hcpe3.join_games(headers, moves, visits).view(np.uint8)
