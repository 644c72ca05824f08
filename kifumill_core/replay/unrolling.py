"""Games to training positions and targets, in one kernel call for any number of games.

Every game was replayed by the full rules before it was stored or when its file was read. So no
moves are generated here: a move is only checked so far that playing it leaves a sound board.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, signed
from kifumill_core.network.encoded import LEAD_PLIES, NO_LEAD
from kifumill_core.replay.game_moves import GameMoves
from kifumill_core.shogi.board import (
    BOARD,
    NO_MOVE,
    Board,
    copy_board,
    new_board,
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
from kifumill_core.shogi.pieces import ENEMY, GOLD, KING, LAST_SQUARE, ROOK

_CODE_MASK = 2 * PROMOTES - 1
POSITION = np.dtype([("board", BOARD), ("history", np.uint16, HISTORY_PLIES)])
"""A board, and the latest moves that led to it."""


class Unrolled(NamedTuple):
    """One row for each ply that had a full search. Chances are for the side to move."""

    positions: NDArray[Any]  # (rows,) of POSITION
    results: NDArray[np.float32]
    values: NDArray[np.float32]  # as the games have them
    values_ahead: NDArray[np.float32]  # with the later ones mixed in, as `unroll` describes
    leads: NDArray[np.int8]  # (rows, 3), as in `Encoded`
    policy_counts: NDArray[np.uint16]
    policy: NDArray[np.uint16]  # (entries, 2): label and weight


class UnsoundGameError(Exception):
    """The game with this `index` has a move or a policy target that cannot be unrolled."""

    def __init__(self, index: int) -> None:
        self.index = index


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
def _look_ahead(
    games: GameMoves, game: int, first: int, later_share: float, end_row: int, out: Unrolled
) -> None:
    """For the rows of one game: the TD(lambda) mean of each value and the later ones."""
    mean, row = np.float64(games.endings[game]), end_row  # the mean is for Black
    for ply in range(games.plies[game] - 1, -1, -1):
        white, value = (games.starts[game].turn + ply) & 1, np.float64(games.values[first + ply])
        value = 1 - value if white else value
        if not math.isnan(value):
            mean = value if math.isnan(mean) else value + later_share * (mean - value)
        if games.full_search[first + ply]:
            row -= 1
            out.values_ahead[row] = 1 - mean if white else mean


@inline
def _fill_leads(
    games: GameMoves, first: int, plies: int, leads: Any, row: int, out: Unrolled
) -> None:
    """For one game's rows. A single position says nothing of what follows."""
    for ply in range(plies):
        if games.full_search[first + ply]:
            for column, ahead in enumerate(LEAD_PLIES):
                is_known = plies > 1 and ply + ahead <= plies
                lead = max(-127, min(127, leads[ply + ahead])) if is_known else NO_LEAD
                out.leads[row, column] = lead
            row += 1


@inline
def _label_policy(games: GameMoves, ply: int, turn: int, policy: Any) -> None:
    """Put a ply's policy target at the start of `policy`."""
    low = games.policy_offsets[ply]
    codes, weights = games.policy_codes[low:], games.policy_weights[low:]
    for index in range(np.uint64(games.policy_offsets[ply + 1] - low)):
        policy[index, 0] = label_of(oriented(signed(codes[index]), turn) & _CODE_MASK)
        policy[index, 1] = weights[index]


@kernel
def _unroll(
    games: GameMoves, later_share: float, history: Any, leads: Any, out: Unrolled
) -> tuple[int, int, int]:
    """Gives the index of the first unsound game or -1, and the numbers of rows and of entries.

    `leads` is room for the mover's material lead at each ply of one game.
    """
    board, end, row, entry = new_board(), 0, 0, 0
    for game in range(len(games.plies)):
        first, end = end, end + games.plies[game]
        if not games.wanted[game]:
            continue
        copy_board(games.starts[game], board)
        forget_moves(history)
        leads[0], first_row, result = material_lead(board), row, games.results[game]
        for ply in range(first, end):
            turn, code = signed(board.turn), signed(games.codes[ply])
            move = oriented(code, turn)
            low, high = games.policy_offsets[ply], games.policy_offsets[ply + 1]
            fits = 0 <= low <= high <= min(len(games.policy_codes), low + MAX_MOVES)
            fits &= entry + high - low < len(out.policy)
            is_sound = code <= _CODE_MASK and move >= 0 and _is_sound(board, move)
            if not (fits and (is_sound or (code == NO_MOVE and games.plies[game] == 1))):
                return game, 0, 0
            if games.full_search[ply]:
                copy_board(board, out.positions[row].board)
                for age in range(HISTORY_PLIES):
                    out.positions[row].history[age] = history[age]
                out.results[row] = 1 - result if turn else result
                out.values[row] = out.values_ahead[row] = games.values[ply]
                out.policy[entry, 0], out.policy[entry, 1] = label_of(move) * is_sound, is_sound
                _label_policy(games, ply, turn, out.policy[entry:])
                out.policy_counts[row] = max(1, high - low)
                row, entry = row + 1, entry + max(1, high - low)
            if is_sound:
                leads[ply - first + 1] = -(leads[ply - first] + material_gain(board, move))
                remember_move(history, move, history)
                play(board, move, board)
        _fill_leads(games, first, games.plies[game], leads, first_row, out)
        if later_share:
            _look_ahead(games, game, first, later_share, row, out)
    return -1, row, entry


def unroll(games: GameMoves, value_horizon: float) -> Unrolled:
    """A ply with no policy target gets the move played. Raises `UnsoundGameError`.

    A position without a move gets one entry of weight 0, so its policy target is all zeros.
    With a `value_horizon` h, `values_ahead` has the TD(h / (h + 1)) mean of each search value and
    the later ones. That mean ends in the result, unless the record may stop long before its result.
    """
    room = int(np.count_nonzero(games.full_search))
    out = Unrolled(
        np.empty(room, POSITION),
        np.empty(room, np.float32),
        np.empty(room, np.float32),
        np.empty(room, np.float32),
        np.empty((room, len(LEAD_PLIES)), np.int8),
        np.empty(room, np.uint16),
        np.empty((len(games.policy_codes) + room + 1, 2), np.uint16),
    )
    history, leads = np.empty(HISTORY_PLIES, np.uint16), np.empty(len(games.codes) + 1, np.int64)
    later_share = value_horizon / (value_horizon + 1)
    unsound, rows, entries = _unroll(games, later_share, history, leads, out)
    if unsound >= 0:
        raise UnsoundGameError(unsound)
    return Unrolled._make([*(column[:rows] for column in out[:-1]), out.policy[:entries]])
