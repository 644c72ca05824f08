"""What unrolling needs of any number of games, in the one form that its kernel reads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.records.game import Game
from kifumill_core.records.game_columns import ENDINGS, GAME_ROW, WINNERS, GameColumns
from kifumill_core.records.start_boards import read_boards
from kifumill_core.shogi.board import BOARD
from kifumill_core.shogi.packing import Boards

BLACK_RESULTS = np.array([0.5, 1, 0], np.float32)
"""By winner: a draw, Black and White."""


class GameMoves(NamedTuple):
    """Some games' columns, back to back. Chances for a whole game are Black's."""

    wanted: NDArray[np.bool_]
    """(games,), as are the next four. Of a game that is not wanted, only `plies` is read."""
    starts: Boards
    plies: NDArray[np.int64]
    results: NDArray[np.float32]
    endings: NDArray[np.float32]
    """The result if the record reaches it, or NaN."""
    codes: NDArray[np.uint16]
    """(positions,), as are the next two. They and the rest are as in `Game`."""
    values: NDArray[np.float32]
    full_search: NDArray[np.bool_]
    policy_offsets: NDArray[np.int64]
    """(positions + 1,), counted through all the games."""
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]


def moves_of_games(games: Sequence[Game]) -> GameMoves:
    """All of them are wanted."""
    results = [
        BLACK_RESULTS[WINNERS.index(game.winner)] if game.has_result else math.nan for game in games
    ]
    lengths = (game.policy_offsets[1:] - game.policy_offsets[:-1] for game in games)
    return GameMoves(
        np.ones(len(games), np.bool_),
        read_boards([game.start_sfen for game in games])[0],
        np.array([len(game) for game in games], np.int64),
        np.array(results, np.float32),
        np.where([game.ending == "unknown" for game in games], np.nan, results).astype(np.float32),
        *_ply_columns(games, lengths),
    )


def moves_of_batches(batches: Sequence[GameColumns], wanted: NDArray[np.bool_]) -> GameMoves:
    """`wanted` has an entry for each game of the batches."""
    table = np.frombuffer(b"".join(batch.table.tobytes() for batch in batches), GAME_ROW)
    results = np.where(table["has_result"], BLACK_RESULTS[table["winner"]], np.float32("nan"))
    sfens = [sfen for batch in batches for sfen in batch.start_sfens()]
    starts, chosen = np.zeros(len(table), BOARD), np.flatnonzero(wanted)
    boards, _ = read_boards([sfens[index] for index in chosen.tolist()])
    starts.view(f"V{BOARD.itemsize}")[chosen] = boards.view(f"V{BOARD.itemsize}")
    return GameMoves(
        wanted,
        starts,
        table["plies"].astype(np.int64),
        results,
        np.where(table["ending"] == ENDINGS.index("unknown"), np.float32("nan"), results),
        *_ply_columns(batches, (batch.policy_lengths for batch in batches)),
    )


def _ply_columns(
    parts: Sequence[Game] | Sequence[GameColumns], policy_lengths: Iterable[NDArray[Any]]
) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The fields of `GameMoves` from `codes` on."""

    def joined(name: str, dtype: type) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *(getattr(part, name) for part in parts)])

    return (
        joined("move_codes", np.uint16),
        joined("search_values", np.float32),
        joined("full_search", np.bool_),
        np.concatenate([np.zeros(1, np.int64), *policy_lengths]).cumsum(),
        joined("policy_codes", np.uint16),
        joined("policy_weights", np.uint16),
    )
