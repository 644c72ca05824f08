"""The games in a search thread's slots, as its kernel writes them down."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import pasted
from kifumill_core.jit.records import (
    Bool,
    Float32,
    Float64,
    Int32,
    Int64,
    Records,
    UInt16,
    record_dtype,
)

POLICY_ROOM = 8192
"""Policy entries that a slot holds. Python empties it when the next move's might not fit."""


class GameState(Protocol):
    """The game in one slot."""

    in_play: Bool
    verdict: Int32  # for the side to move, once the game is over
    opening_plies: Int32  # moves before this ply are drawn from the bare policy
    policy_entries: Int32
    seed: Int64
    resign_below: Float64
    moves_played: Int64  # in all the slot's games


class Ply(Protocol):
    """One move, with the fields that `Game` has for it."""

    code: UInt16
    policy_count: UInt16
    value: Float32
    model: Int32
    full_search: Bool


GAME_STATE, PLY = record_dtype(GameState), record_dtype(Ply)


class GameRecord(NamedTuple):
    """One slot's game."""

    state: GameState
    plies: Records[Ply]
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]


class GameRecords(NamedTuple):
    """The fields of `GameRecord`, each with a leading axis for the slot."""

    states: NDArray[Any]
    plies: NDArray[Any]
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]


@pasted
def record_at(records: GameRecords, index: int) -> GameRecord:
    """A view of one slot's game."""
    return GameRecord(
        records.states[index],
        records.plies[index],
        records.policy_codes[index],
        records.policy_weights[index],
    )
