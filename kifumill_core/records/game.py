"""One game with its training targets and provenance: what every part of kifumill passes around."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.shogi.results import Colour, Ending

NO_MODEL = -1
POLICY_TOTAL = 65535
"""The quantised weights of one policy target sum to at most this."""


@dataclass(frozen=True, eq=False)
class Game:
    """A start position, the moves played from it, and what a network can learn from them.

    Each per-move array has one entry a ply, for the position before that move. A single teacher
    position is a game of one move. Moves are Apery `move16` codes in real board coordinates.
    """

    id: str
    """32 hex digits, given when the game starts."""
    start_sfen: str
    move_codes: NDArray[np.uint16]
    ending: Ending
    winner: Colour | None
    has_result: bool
    """False when the game says nothing of who won, which is not a draw."""
    search_values: NDArray[np.float32]
    """The mover's chance to win by the search. NaN where there was none."""
    full_search: NDArray[np.bool_]
    """Whether the ply is for training. Opening moves, for one, are only replayed."""
    models: NDArray[np.int32]
    """The generation that chose the move, or `NO_MODEL`."""
    policy_offsets: NDArray[np.int32]
    """(plies + 1,). A ply's target spans offsets[ply] to offsets[ply + 1], and may be empty."""
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]
    """Above zero, and meaningful relative to the ply's other weights."""
    worker: str = ""
    """The worker's name, or for an imported game its source."""
    seed: int = 0
    """An unsigned 64-bit number."""
    settings: str = field(default="{}", repr=False)
    """The search and self-play settings that it began with, and any `changes` since, as JSON."""
    played_out: bool = False
    """Whether resignation was switched off for this game."""
    exact_scores: NDArray[np.float32] | None = field(default=None, repr=False)
    """An imported game's mate distances and very large scores, as `values.py` describes."""

    def __len__(self) -> int:
        return len(self.move_codes)

    @property
    def is_value_only(self) -> bool:
        """Whether it is a teacher position without a move. Its one move code is then 0."""
        return len(self.move_codes) == 1 and not self.move_codes[0]

    @property
    def moves(self) -> list[str]:
        """The moves in USI notation. A position without a move has none."""
        return [move_to_usi(code) for code in self.move_codes.tolist() if code]

    @property
    def trainable_positions(self) -> int:
        """The plies that are for training, which leaves out openings and fast searches."""
        return int(np.count_nonzero(self.full_search))

    def policy(self, ply: int) -> dict[str, float]:
        """The policy target before move `ply` (from 0), summing to 1. Empty if it has none."""
        ply = range(len(self))[ply]
        span = slice(self.policy_offsets[ply], self.policy_offsets[ply + 1])
        weights = self.policy_weights[span].tolist()
        moves = map(move_to_usi, self.policy_codes[span].tolist())
        total = sum(weights)
        return {move: weight / total for move, weight in zip(moves, weights, strict=True)}


class Opening(msgspec.Struct, frozen=True):
    """Where a game starts."""

    sfen: str
    moves: tuple[int, ...] = ()
    """Legal moves from `sfen`, as Apery codes. Play starts after them."""


def unsearched_game(id: str, start_sfen: str, move_codes: Sequence[int]) -> Game:
    """Moves with no targets and no result, such as an opening."""
    plies = len(move_codes)
    return Game(
        id=id,
        start_sfen=start_sfen,
        move_codes=np.array(move_codes, np.uint16),
        ending="unknown",
        winner=None,
        has_result=False,
        search_values=np.full(plies, np.nan, np.float32),
        full_search=np.zeros(plies, np.bool_),
        models=np.full(plies, NO_MODEL, np.int32),
        policy_offsets=np.zeros(plies + 1, np.int32),
        policy_codes=np.zeros(0, np.uint16),
        policy_weights=np.zeros(0, np.uint16),
    )
