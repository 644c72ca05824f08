"""Stored games to training positions and targets, in one kernel call for any number of games.

Every game was replayed by the full rules before it was stored, and its batch has a checksum. So no
moves are generated here: a move is only checked so far that playing it leaves a sound board.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, signed
from kifumill_core.network.encoded import LEAD_PLIES, NO_LEAD
from kifumill_core.records.game import Game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.board import (
    BOARD,
    NO_MOVE,
    Board,
    copy_board,
    oriented,
    origin_of,
    play,
    target_of,
)
from kifumill_core.shogi.encoding import label_of
from kifumill_core.shogi.history import forget_moves, remember_move
from kifumill_core.shogi.leaves import HISTORY_PLIES, MAX_MOVES
from kifumill_core.shogi.material import material_gain, material_lead
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.packing import read_board
from kifumill_core.shogi.pieces import ENEMY, GOLD, KING, LAST_SQUARE, ROOK
from kifumill_core.system.errors import KifumillError

_CODE_MASK = 2 * PROMOTES - 1
_BLACK_RESULTS = {"black": 1.0, None: 0.5, "white": 0.0}


class _Games(NamedTuple):
    """Some games' columns, back to back. Chances for a whole game are Black's."""

    starts: NDArray[Any]  # (games,) of BOARD, which the kernel plays on
    plies: NDArray[np.int64]  # (games,)
    results: NDArray[np.float32]  # (games,)
    endings: NDArray[np.float32]  # (games,): the result if the record reaches it, or NaN
    codes: NDArray[np.uint16]  # this and the next two: one entry a ply
    values: NDArray[np.float32]
    full_search: NDArray[np.bool_]
    offsets: NDArray[np.int32]  # plies + 1 entries a game, from 0 in each
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]
    leads: NDArray[np.int64]  # scratch: the mover's material lead at each ply of one game


class Unrolled(NamedTuple):
    """One row for each ply that had a full search. Chances are for the side to move."""

    boards: NDArray[Any]  # (rows,) of BOARD
    histories: NDArray[np.uint16]  # (rows, HISTORY_PLIES)
    results: NDArray[np.float32]
    values: NDArray[np.float32]
    leads: NDArray[np.int8]  # (rows, 3), as in `Encoded`
    policy_counts: NDArray[np.uint16]
    policy: NDArray[np.uint16]  # (entries, 2): label and weight


@inline
def _is_sound(board: Board, move: int) -> bool:
    origin, target = origin_of(move), target_of(move)
    if target > LAST_SQUARE or origin > DROP + GOLD:
        return False
    taken = board.squares[target]
    if origin > DROP:
        return board.hand[origin - DROP - 1] > 0 and taken == 0
    piece = board.squares[origin]
    may_move = 0 < piece <= (ROOK if move & PROMOTES else ENEMY - 1)
    return may_move and (taken == 0 or (taken > ENEMY and taken != ENEMY + KING))


@inline
def _look_ahead(games: _Games, game: int, first: int, later_share: float) -> None:
    """Replace one game's values by TD(lambda) means of each and the later ones."""
    mean = np.float64(games.endings[game])  # for Black
    for ply in range(games.plies[game] - 1, -1, -1):
        white, value = (games.starts[game].turn + ply) & 1, np.float64(games.values[first + ply])
        value = 1 - value if white else value
        if not math.isnan(value):
            mean = value if math.isnan(mean) else value + later_share * (mean - value)
        games.values[first + ply] = 1 - mean if white else mean


@inline
def _fill_leads(games: _Games, first: int, plies: int, row: int, out: Unrolled) -> None:
    """For one game's rows. A single position says nothing of what follows."""
    for ply in range(plies):
        if games.full_search[first + ply]:
            for column, ahead in enumerate(LEAD_PLIES):
                is_known = plies > 1 and ply + ahead <= plies
                lead = max(-127, min(127, games.leads[ply + ahead])) if is_known else NO_LEAD
                out.leads[row, column] = lead
            row += 1


@kernel
def _unroll(games: _Games, later_share: float, history: Any, out: Unrolled) -> tuple[int, int]:
    """Gives the index of the first unsound game or -1, and the number of policy entries."""
    first = first_entry = row = entry = 0
    for game in range(len(games.plies)):
        board, result = games.starts[game], games.results[game]
        if later_share:
            _look_ahead(games, game, first, later_share)
        forget_moves(history)
        games.leads[0], first_row = material_lead(board), row
        for ply in range(first, first + games.plies[game]):
            turn, code = signed(board.turn), signed(games.codes[ply])
            move = oriented(code, turn)
            low = first_entry + games.offsets[ply + game]
            high = first_entry + games.offsets[ply + game + 1]
            fits = first_entry <= low <= high <= min(len(games.policy_codes), low + MAX_MOVES)
            is_sound = code <= _CODE_MASK and move >= 0 and _is_sound(board, move)
            if not (fits and (is_sound or (code == NO_MOVE and games.plies[game] == 1))):
                return game, 0
            if games.full_search[ply]:
                copy_board(board, out.boards[row])
                for age in range(HISTORY_PLIES):
                    out.histories[row, age] = history[age]
                out.results[row], out.values[row] = (
                    1 - result if turn else result,
                    games.values[ply],
                )
                out.policy[entry, 0], out.policy[entry, 1] = label_of(move) * is_sound, is_sound
                for index in range(high - low):
                    target = oriented(signed(games.policy_codes[low + index]), turn)
                    out.policy[entry + index, 0] = label_of(target & _CODE_MASK)
                    out.policy[entry + index, 1] = games.policy_weights[low + index]
                out.policy_counts[row] = max(1, high - low)
                row, entry = row + 1, entry + max(1, high - low)
            if is_sound:
                lead = games.leads[ply - first] + material_gain(board, move)
                games.leads[ply - first + 1] = -lead
                remember_move(history, move, history)
                play(board, move, board)
        _fill_leads(games, first, games.plies[game], first_row, out)
        first += games.plies[game]
        first_entry += games.offsets[first + game]
    return -1, entry


def unroll(games: Sequence[Game], value_horizon: float) -> Unrolled:
    """A ply with no policy target gets the move played. Raises KifumillError on an unsound game.

    A position without a move gets one entry of weight 0, so its policy target is all zeros.
    With a `value_horizon` h, each search value becomes the TD(h / (h + 1)) mean of it and the later
    ones. That mean ends in the result, unless the record may stop long before its result.
    """
    columns = _columns(games)
    rows = int(np.count_nonzero(columns.full_search))
    out = Unrolled(
        np.empty(rows, BOARD),
        np.empty((rows, HISTORY_PLIES), np.uint16),
        np.empty(rows, np.float32),
        np.empty(rows, np.float32),
        np.empty((rows, len(LEAD_PLIES)), np.int8),
        np.empty(rows, np.uint16),
        np.empty((len(columns.policy_codes) + rows, 2), np.uint16),
    )
    later_share, history = value_horizon / (value_horizon + 1), np.empty(HISTORY_PLIES, np.uint16)
    unsound, entries = _unroll(columns, later_share, history, out)
    if unsound >= 0:
        check_game(games[unsound])  # which names the fault
        raise KifumillError(f"game {games[unsound].id} cannot be replayed: run `kifumill verify`")
    return out._replace(policy=out.policy[:entries])


def _columns(games: Sequence[Game]) -> _Games:
    def joined(name: str, dtype: type) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *(getattr(game, name) for game in games)])

    results = [_BLACK_RESULTS[game.winner] if game.has_result else math.nan for game in games]
    starts = {sfen: read_board(sfen)[0].tobytes() for sfen in {game.start_sfen for game in games}}
    return _Games(
        np.frombuffer(bytearray().join(starts[game.start_sfen] for game in games), BOARD),
        np.array([len(game) for game in games], np.int64),
        np.array(results, np.float32),
        np.where([game.ending == "unknown" for game in games], np.nan, results).astype(np.float32),
        joined("move_codes", np.uint16),
        joined("search_values", np.float32),
        joined("full_search", np.bool_),
        joined("policy_offsets", np.int32),
        joined("policy_codes", np.uint16),
        joined("policy_weights", np.uint16),
        np.empty(1 + max(map(len, games), default=0), np.int64),
    )
