"""The games of a batch as the columns in which they are stored.

A batch of imported positions has thousands of games, and a `Game` for each costs more than all that
is done with them. So the learner and `export` read the columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.records.exact_column import games_with_exact_scores
from kifumill_core.records.game import Game
from kifumill_core.shogi.results import Colour, Ending

# A stored number is an index into these, so they may only grow at the end.
ENDINGS: tuple[Ending, ...] = (
    "mate", "resign", "declaration", "repetition", "perpetual_check", "move_limit", "unknown",
)  # fmt: skip
WINNERS: tuple[Colour | None, ...] = (None, "black", "white")

GAME_ROW = np.dtype(
    [
        ("id", "V16"),
        ("seed", "<u8"),
        ("plies", "<u4"),
        ("start_sfen", "<u2"),  # this and the next two index the texts
        ("worker", "<u2"),
        ("settings", "<u2"),
        ("ending", "u1"),
        ("winner", "u1"),
        ("has_result", "u1"),
        ("played_out", "u1"),
    ]
)


class GameColumns(NamedTuple):
    """Games back to back. A field that `Game` also has means what it does there."""

    table: NDArray[Any]
    """(games,) of `GAME_ROW`."""
    texts: list[str]
    move_codes: NDArray[np.uint16]
    """(positions,), as are the next four."""
    search_values: NDArray[np.float32]
    full_search: NDArray[np.bool_]
    models: NDArray[np.int32]
    policy_lengths: NDArray[np.uint16]
    """How many entries of the next two columns belong to each ply."""
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]
    exact_scores: NDArray[np.float32] | None = None
    """(positions,), with NaN for the games that have none."""

    def ids(self) -> list[str]:
        """As `Game.id`."""
        return self.table["id"].tobytes().hex(" ", 16).split()

    def start_sfens(self) -> list[str]:
        """As `Game.start_sfen`."""
        return [self.texts[index] for index in self.table["start_sfen"].tolist()]

    def first_plies(self) -> NDArray[np.int64]:
        """(games,): where each begins in the columns of plies."""
        return self.table["plies"].cumsum(dtype=np.int64) - self.table["plies"]

    def games(self, indices: Sequence[int] | None = None) -> list[Game]:
        """A `Game` for each, or for those with these indices. Its arrays are views of these."""
        chosen, plies = slice(None) if indices is None else list(indices), self.table["plies"]
        offsets = np.zeros(len(self.move_codes) + 1, np.int32)
        np.cumsum(self.policy_lengths, out=offsets[1:])
        has_exact = games_with_exact_scores(self.exact_scores, plies)
        columns = (
            column[chosen].tolist() for column in (self.table, self.first_plies(), has_exact)
        )
        return [
            self._game(row, first, offsets, is_exact)
            for row, first, is_exact in zip(*columns, strict=True)
        ]

    def _game(self, row: Any, first: int, offsets: NDArray[np.int32], is_exact: bool) -> Game:
        """`row` is the game's row of the table, and `first` its first ply among all."""
        game_id, seed, length, sfen, worker, settings, ending, winner, has_result, played_out = row
        plies, exact = slice(first, first + length), self.exact_scores
        entries = slice(offsets[first], offsets[first + length])
        return Game(
            id=game_id.hex(),
            start_sfen=self.texts[sfen],
            move_codes=self.move_codes[plies],
            ending=ENDINGS[ending],
            winner=WINNERS[winner],
            has_result=bool(has_result),
            search_values=self.search_values[plies],
            full_search=self.full_search[plies],
            models=self.models[plies],
            policy_offsets=offsets[first : first + length + 1] - offsets[first],
            policy_codes=self.policy_codes[entries],
            policy_weights=self.policy_weights[entries],
            worker=self.texts[worker],
            seed=seed,
            settings=self.texts[settings],
            played_out=bool(played_out),
            exact_scores=exact[plies] if exact is not None and is_exact else None,
        )


NO_GAMES = GameColumns(
    table=np.zeros(0, GAME_ROW),
    texts=[],
    move_codes=np.zeros(0, np.uint16),
    search_values=np.zeros(0, np.float32),
    full_search=np.zeros(0, np.bool_),
    models=np.zeros(0, np.int32),
    policy_lengths=np.zeros(0, np.uint16),
    policy_codes=np.zeros(0, np.uint16),
    policy_weights=np.zeros(0, np.uint16),
)
