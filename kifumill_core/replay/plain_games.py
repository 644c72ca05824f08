"""The games of an hcpe3 file, checked by the rules in bulk.

A game is plain if all of it is legal and it has no handicap, as nearly all are. Any other is left
to the format's own `examine`, which reads one game at a time, and gives the same for a plain one.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import MAX_PLIES
from kifumill_core.formats.scores import to_values
from kifumill_core.formats.teacher.game_files import GameBlock, u16_at
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT, MOVE_LIMIT, is_result
from kifumill_core.formats.teacher.huffman import HCP
from kifumill_core.formats.teacher.screening import SOUND, judge
from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.records.game import POLICY_TOTAL
from kifumill_core.records.game_columns import WINNERS
from kifumill_core.records.legality import WHOLE, new_code_set, replay_moves
from kifumill_core.records.start_boards import have_handicap
from kifumill_core.replay.game_moves import BLACK_RESULTS, GameMoves
from kifumill_core.shogi.board import BOARD, copy_board
from kifumill_core.shogi.endings import DECLARED, OUT_OF_MOVES, PLAYING, TRAIL, explain

_RULED_WINNERS = np.array(
    [
        [WINNERS.index(explain(verdict, turn)[1]) if verdict else 0 for turn in (0, 1)]
        for verdict in range(OUT_OF_MOVES)
    ]
)
"""By the verdict on a game's last position, and the colour that is to move there."""


def plain_games(block: GameBlock, scale: float, played_moves: bool) -> GameMoves:
    """Those games are `wanted` that are plain. With `played_moves`, no ply has a policy target."""
    headers, plies = HCPE3_FORMAT.headers(block), len(block.places)
    verdicts, starts, _ = judge(HCP, headers["start"].copy())
    results, entries = headers["result"].copy(), len(block.data) // 4
    games = GameMoves(
        wanted=(verdicts == SOUND) & is_result(results) & ~have_handicap(starts),
        starts=starts,
        plies=block.plies,
        results=np.empty(len(starts), np.float32),
        endings=np.empty(len(starts), np.float32),
        codes=np.empty(plies, np.uint16),
        values=np.empty(plies, np.float32),
        full_search=np.empty(plies, np.bool_),
        policy_offsets=np.zeros(plies + 1, np.int64),
        policy_codes=np.empty(entries, np.uint16),
        policy_weights=np.empty(entries, np.uint16),
    )
    _read_moves(block.data, block.places, _values_of_scores(scale), games)
    room = min(plies, MAX_PLIES) + 1
    labels = np.empty(plies + entries, np.uint16)
    _replay_all(games, results, np.empty(room, BOARD), np.empty(room, TRAIL), labels)
    if played_moves:
        games.policy_offsets.fill(0)
    return games


@lru_cache(maxsize=16)
def _values_of_scores(scale: float) -> NDArray[np.float32]:
    """(65536,), by a score's 16 bits."""
    return to_values(np.arange(1 << 16, dtype=np.uint16).view(np.int16), scale)


@inline
def _read_visits(data: Any, at: int, candidates: int, ply: int, games: GameMoves) -> None:
    """As `visit_targets`. From `at` on, each candidate has a u16 code and a u16 count."""
    total, entry = 0, games.policy_offsets[ply]
    for place in range(at, at + 4 * candidates, 4):
        total += u16_at(data, place + 2)
    for place in range(at, at + 4 * candidates, 4):
        weight = u16_at(data, place + 2)
        if total > POLICY_TOTAL:
            weight = weight * POLICY_TOTAL // total
        games.policy_codes[entry], games.policy_weights[entry] = u16_at(data, place), weight
        entry += weight > 0
    games.full_search[ply], games.policy_offsets[ply + 1] = total > 0, entry


@kernel
def _read_moves(data: Any, places: Any, values: Any, games: GameMoves) -> None:
    """Fill the columns that have an entry for each ply, and the policy targets."""
    end = 0
    for game in range(len(games.plies)):
        first, end, has_scores = end, end + games.plies[game], False
        for ply in range(first, end):
            at = places[ply]
            score, candidates = u16_at(data, at + 2), u16_at(data, at + 4)
            games.codes[ply], has_scores = u16_at(data, at), has_scores or score != 0
            games.values[ply] = values[score] if score or candidates else np.nan
            _read_visits(data, at + 6, candidates, ply, games)
        if not has_scores:
            for ply in range(first, end):
                games.values[ply] = np.nan


@routine
def _settle(result: int, verdict: int, turn: int, plies: int) -> tuple[int, bool]:
    """As `settle`: the winner, and whether the record reaches the game's end.

    `result` is the header's byte. `verdict` is that on the last position, where `turn` is to move.
    """
    if verdict not in (PLAYING, DECLARED):
        return signed(_RULED_WINNERS[verdict, turn]), True
    winner = result & 3
    if winner == 0:
        return winner, result == MOVE_LIMIT
    return winner, plies > 1 and (winner != 1 + turn or verdict == DECLARED)


@kernel
def _replay_all(games: GameMoves, results: Any, boards: Any, trail: Any, labels: Any) -> None:
    """Take the games that break a rule out of `wanted`, and settle the results of the rest.

    The last three arrays are room for `replay_moves`.
    """
    end, legal = 0, new_code_set()
    legal[:] = False
    for game in range(len(games.plies)):
        plies = games.plies[game]
        first, end = end, end + plies
        games.wanted[game] &= 0 < plies <= MAX_PLIES
        if games.wanted[game]:
            copy_board(games.starts[game], boards[0])
            codes, offsets = games.codes[first:end], games.policy_offsets[first : end + 1]
            fault, last, verdict = replay_moves(
                boards, trail, codes, offsets, games.policy_codes, labels, labels, legal
            )
            games.wanted[game] = fault == WHOLE
            if fault == WHOLE:
                winner, is_over = _settle(results[game], verdict, boards[last].turn, plies)
                games.results[game] = BLACK_RESULTS[winner]
                games.endings[game] = BLACK_RESULTS[winner] if is_over else np.nan
            else:
                legal[:] = False
