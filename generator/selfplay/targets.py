"""Turn a search's policy into a compact training target."""

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from generator.search.tree import Floats
from kifumill_core.jit import inline, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.records.game import POLICY_TOTAL
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.moves import MoveList

_KEPT_BITS = 6
"""Weights keep this many significant bits, an error of at most 1.6%, so that they compress."""
_SCALE = (POLICY_TOTAL - MAX_MOVES) / (1 + 2.0**-_KEPT_BITS) - MAX_MOVES
_DROPPED_BITS = 24 - _KEPT_BITS  # of a float32
_BUCKET_SHIFT, _BUCKETS = 21, 128  # four buckets an octave, from 2 ** -15 up
_FIRST_BUCKET = int(np.float32(2.0**-15).view(np.int32)) >> _BUCKET_SHIFT
_new_buckets = stack_array(types.float32, _BUCKETS)


@inline
def _bucket(weight: float) -> int:
    return max(0, (signed(np.float32(weight).view(np.int32)) >> _BUCKET_SHIFT) - _FIRST_BUCKET)


@inline
def _coarse(weight: float) -> int:
    bits = np.float32(weight).view(np.int32) + (1 << _DROPPED_BITS - 1)
    return max(1, int(np.int32(bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32) + 0.5))


@inline
def write_target(
    moves: MoveList,
    policy: Floats,
    count: int,
    turn: int,
    tail: float,
    codes: NDArray[np.uint16],
    weights: NDArray[np.uint16],
) -> int:
    """Write a target to `codes` and `weights`, which need room for `count`. Gives its length.

    `policy` holds the weights of `count` moves in the view of colour `turn`, and is overwritten.
    The least likely moves are left out, as long as they hold at most `tail` of the probability.
    """
    masses, total = _new_buckets(), 0.0
    for index in range(count):
        total += policy[index]
    for bucket in range(_BUCKETS):
        masses[bucket] = 0.0
    for index in range(count):
        policy[index] *= _SCALE / total
        masses[_bucket(policy[index])] += policy[index]
    lowest_kept, lost = 0, np.float64(masses[0])
    while lost <= tail * _SCALE:
        lowest_kept += 1
        lost += masses[lowest_kept]

    length = 0
    for index in range(count):
        codes[length], weights[length] = oriented(moves[index], turn), _coarse(policy[index])
        length += _bucket(policy[index]) >= lowest_kept and policy[index] > 0
    return length
