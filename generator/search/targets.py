"""Turn a search's policy into a compact training target."""

from typing import Any

import numpy as np
from numba.core import types

from generator.search.tree import ROOT, Tree
from kifumill_core.jit import inline, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.records.game import POLICY_TOTAL
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.leaves import MAX_MOVES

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
def record_policy(tree: Tree, target: Any, tail: float) -> int:
    """Append the root's target to the seat's policy, and give its number of entries.

    The least likely moves are left out, as long as they hold at most `tail` of the probability.
    """
    root, masses, total = tree.nodes[ROOT], _new_buckets(), 0.0
    for index in range(root.move_count):
        total += target[index]
    for bucket in range(_BUCKETS):
        masses[bucket] = 0.0
    for index in range(root.move_count):
        target[index] *= _SCALE / total
        masses[_bucket(target[index])] += target[index]
    lowest_kept, lost = 0, np.float64(masses[0])
    while lost <= tail * _SCALE:
        lowest_kept += 1
        lost += masses[lowest_kept]

    first = end = signed(tree.seat.policy_entries)
    for index in range(root.move_count):
        tree.policy_codes[end] = oriented(tree.moves[index], root.board.turn)
        tree.policy_weights[end] = _coarse(target[index])
        end += _bucket(target[index]) >= lowest_kept and target[index] > 0
    tree.seat.policy_entries = end
    return end - first
