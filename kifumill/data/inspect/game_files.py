"""Examining a binary file whose records are games."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill.data.inspect.kernels import ILLEGAL_CANDIDATE, policy_sizes
from kifumill.data.inspect.sampling import Sampler
from kifumill.data.inspect.sources import Source
from kifumill.data.inspect.tally import Positions, Tally
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.game_files import GameBlock, GameFormat, at_every_byte
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT, is_result
from kifumill_core.formats.teacher.huffman import Bytes
from kifumill_core.formats.teacher.screening import CAUSES, NO_RESULT, SOUND, judge_games
from kifumill_core.shogi.packing import Boards

STRETCH_PLIES = 2048
_NO_MOVES, _BAD_CANDIDATE = max(CAUSES) + 1, max(CAUSES) + 2
_CAUSES = CAUSES | {
    _NO_MOVES: "the game has no moves",
    _BAD_CANDIDATE: "the game has visits for an illegal move, or for one move twice",
}


def examine_games(source: Source, known: GameFormat, sampler: Sampler, tally: Tally) -> None:
    """Nothing marks where a game starts, so even for a sample the whole file is walked."""
    number, offset = 1, 0
    for block in known.blocks(source.stream, STRETCH_PLIES):
        if isinstance(block, Remainder):
            _count_remainder(block, number, offset, tally)
            return
        if not sampler.gap:
            _examine(known, block, number, tally)
        sampler.count(len(block.places), len(block.plies))
        number, offset = number + len(block.plies), offset + len(block.data)


def _count_remainder(rest: Remainder, number: int, offset: int, tally: Tally) -> None:
    if rest.truncated:
        cause = f"the file is truncated, {rest.size:,} bytes into this game"
    else:
        cause = (
            f"the file is damaged at byte {offset:,}, and no game can be found in its last "
            f"{rest.size:,} bytes"
        )
    tally.damage.add_records("ending", cause, [number])
    tally.damage.unread_bytes += rest.size


def _examine(known: GameFormat, block: GameBlock, first: int, tally: Tally) -> None:
    """`first` is the number of the block's first game in the file, from 1."""
    headers, plies = known.headers(block), block.plies
    games = np.arange(len(plies)).repeat(plies)  # by move, like the next two
    codes = at_every_byte(block.data, "<u2")[block.places]
    scores = at_every_byte(block.data, "<i2")[block.places + 2].astype(np.float64)
    verdicts, _, boards = judge_games(headers["start"], plies, codes)
    verdicts[(verdicts == SOUND) & (plies == 0)] = _NO_MOVES
    sizes = np.ones(len(codes), np.int64)
    if known is HCPE3_FORMAT:  # in a pack, a game may lack a result and be sound
        verdicts[(verdicts == SOUND) & ~is_result(headers["result"])] = NO_RESULT
        sizes = _visited_moves(block, boards, verdicts, games)
        candidates = at_every_byte(block.data, "<u2")[block.places + 4]
        scores[(candidates == 0) & (scores == 0)] = np.nan  # a move that had no search
        unvisited = games[(candidates > 0) & (sizes == 0) & (verdicts[games] == SOUND)]
        cause = "the visits of a move are all zero"
        tally.damage.add_records("minor", cause, (first + np.unique(unvisited)).tolist())
    scores[np.bincount(games, np.abs(scores) > 0, len(plies))[games] == 0] = np.nan

    tally.records += len(plies)
    for verdict in np.unique(verdicts[verdicts != SOUND]).tolist():
        numbers = first + np.flatnonzero(verdicts == verdict)
        tally.damage.add_records("record", _CAUSES[verdict], numbers.tolist())
    sound, winners = verdicts == SOUND, headers["result"] & 3
    tally.add_games(plies[sound], winners[sound])
    before_first = known.first_move_numbers(block) - (plies.cumsum() - plies)
    move_numbers = before_first[games] + np.arange(len(games))
    positions = Positions(boards, scores, winners[games], move_numbers, sizes)
    kept = np.flatnonzero(sound[games])
    tally.add(Positions(*(column.take(kept) for column in positions)))


def _visited_moves(
    block: GameBlock, boards: Boards, verdicts: Bytes, games: NDArray[Any]
) -> NDArray[np.int64]:
    """(m,): each move's policy size. A game with a bad candidate gets that verdict."""
    sizes, sound = np.zeros(len(games), np.int64), np.flatnonzero(verdicts[games] == SOUND)
    sizes[sound] = policy_sizes(boards.take(sound), block.data, block.places[sound])
    verdicts[games[sizes == ILLEGAL_CANDIDATE]] = _BAD_CANDIDATE
    return sizes
