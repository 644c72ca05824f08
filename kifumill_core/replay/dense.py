"""Samples to the full float planes and dense targets of `kifumill.batches`, in one kernel call.

A sample is 49 kB in that form, so writing it is most of the work. The planes of all the rows are
one stream of bits, which is written eight floats at a time and always at an aligned address. They
go straight to memory, which spares reading it first and leaves the cache to the shuffle buffer.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.primitives import (
    BYTE,
    WORD,
    ArrayValue,
    prefetch,
    prefetch_byte,
    primitive,
    stack_array,
)
from kifumill_core.replay.recycling import Recycler
from kifumill_core.replay.samples import MIRRORED_HISTORY, POSITION_BYTES, Samples
from kifumill_core.replay.unrolling import POSITION
from kifumill_core.shogi.attacks import EVERYWHERE, NOWHERE, bit
from kifumill_core.shogi.bitboard import Bitboard, look_up
from kifumill_core.shogi.board import mirror, new_board
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.encoding import MIRRORED_LABELS, label_of, write_features
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    FEATURE_BYTES,
    HAND_OFFSET,
    HISTORY_PLIES,
    PLANE_BYTES,
    POLICY_LABELS,
    hand_bits,
)
from kifumill_core.shogi.moves import list_moves, new_move_list

_FLOATS = ir.VectorType(ir.FloatType(), 8)
_FLOATS_OF_BYTE = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(np.float32).ravel()
_new_features = stack_array(types.uint8, FEATURE_BYTES)


class Dense(NamedTuple):
    """The `Minibatch` fields of the same names."""

    input1: NDArray[np.float32]
    input2: NDArray[np.float32]
    policy: NDArray[np.float32]
    legal: NDArray[np.bool_]
    history: NDArray[np.int32]


class DenseEncoder:
    """One thread at a time uses it."""

    def __init__(self, hand_planes: int) -> None:
        self._hand_bits = hand_bits(hand_planes)
        self._input1, self._input2 = Recycler(np.float32), Recycler(np.float32)
        self._policy, self._legal = Recycler(np.float32), Recycler(np.bool_)

    def encode(
        self, samples: Samples, rows: NDArray[np.int64], mirrored: NDArray[np.bool_]
    ) -> Dense:
        """These rows of samples that do not wrap around. Each array begins with `rows.shape`.

        `mirrored` is flat, with an entry for each row.
        """
        shape, count, hand_planes = rows.shape, rows.size, len(self._hand_bits)
        input1 = self._input1.empty(count * BOARD_PLANES * 81)
        input2 = self._input2.empty(count * hand_planes * 81)
        policy = self._policy.empty(count * POLICY_LABELS)
        legal = self._legal.empty(count * POLICY_LABELS)
        history = np.empty(count * HISTORY_PLIES, np.int32)
        _encode(
            *(np.frombuffer(samples.positions.data, POSITION), rows.ravel(), mirrored),
            *(samples.policy_starts, samples.policy_counts, samples.policy, self._hand_bits),
            *(input1, input2, policy, legal, history),
        )
        return Dense(
            input1.reshape(*shape, BOARD_PLANES, 9, 9),
            input2.reshape(*shape, hand_planes, 9, 9),
            policy.reshape(*shape, POLICY_LABELS),
            legal.reshape(*shape, POLICY_LABELS),
            history.reshape(*shape, HISTORY_PLIES),
        )


@primitive(types.void)
def _stream_byte(builder: Any, bits: Any, table: ArrayValue, out: ArrayValue, at: Any) -> None:
    """Write a bitboard's lowest eight bits as floats. The address of `out[at]` divides by 32."""
    byte = builder.zext(builder.trunc(bits, BYTE), WORD)
    floats = builder.load(table.pointer(builder.mul(byte, WORD(8)), _FLOATS, items=8), align=4)
    store = builder.store(floats, out.pointer(at, _FLOATS, items=8), align=32)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@primitive(types.void)
def _finish_streaming(builder: Any) -> None:
    """Other threads see floats that bypassed the cache only after this."""
    builder.fence("seq_cst")


@inline
def _append_plane(out: Any, planes: int, before: Bitboard, plane: Bitboard) -> None:
    """Write a plane after so many others, the last of which was `before`.

    Its squares after the last aligned address are left for the next plane, or for `_finish_planes`.
    """
    left = planes & 7  # each plane of 81 leaves one square more than the last
    bits, at = before >> 81 - left | plane << left, 81 * planes - left
    for square in range(0, 80, 8):
        _stream_byte(bits >> square, _FLOATS_OF_BYTE, out, at + square)
    if left == 7:
        _stream_byte(bits >> 80, _FLOATS_OF_BYTE, out, at + 80)


@inline
def _finish_planes(out: Any, last: Bitboard) -> None:
    for index in range(len(out) & 7):
        out[len(out) - 1 - index] = 1 if last & bit(80 - index) else 0


@inline
def _append_board_planes(features: Any, row: int, before: Bitboard, out: Any) -> Bitboard:
    """Gives the last plane."""
    for index in range(BOARD_PLANES):
        plane = look_up(features, PLANE_BYTES * index) & EVERYWHERE
        _append_plane(out, BOARD_PLANES * row + index, before, plane)
        before = plane
    return before


@inline
def _append_hand_planes(features: Any, bits: Any, row: int, before: Bitboard, out: Any) -> Bitboard:
    """Gives the last plane."""
    for index in range(len(bits)):
        byte = features[np.uint64(HAND_OFFSET + (bits[index] >> 3))]
        plane = EVERYWHERE if byte >> (bits[index] & 7) & 1 else NOWHERE
        _append_plane(out, len(bits) * row + index, before, plane)
        before = plane
    return before


@inline
def _write_policy(entries: Any, is_mirrored: bool, policy: Any) -> None:
    """`entries` is (n, 2): labels and weights. `policy` is (2187,)."""
    total = 0
    for label in range(POLICY_LABELS):
        policy[label] = 0
    for index in range(len(entries)):
        total += entries[index, 1]
    for index in range(len(entries)):
        label = MIRRORED_LABELS[entries[index, 0]] if is_mirrored else entries[index, 0]
        policy[label] = np.float32(entries[index, 1]) / np.float32(max(total, 1))


@inline
def _write_legal(moves: Any, count: int, legal: Any) -> None:
    for label in range(POLICY_LABELS):
        legal[label] = False
    for index in range(count):
        legal[np.uint64(label_of(moves[index]))] = True


@kernel
def _encode(
    positions: Any,
    rows: Any,
    mirrored: Any,
    starts: Any,
    counts: Any,
    entries: Any,
    hand_places: Any,
    input1: Any,
    input2: Any,
    policy: Any,
    legal: Any,
    history: Any,
) -> None:
    """The arrays from `input1` on are flat, and the two of planes are aligned."""
    position, moves = new_board_state(), new_move_list()
    image, features = new_board(), _new_features()
    board_plane = hand_plane = NOWHERE
    for row in range(len(rows)):
        sample, coming = rows[row], rows[min(row + 1, len(rows) - 1)]
        target = entries[starts[sample] : starts[sample] + signed(counts[sample])]
        prefetch(target, 0)
        prefetch(starts, coming)
        prefetch(counts, coming)
        for offset in (0, POSITION_BYTES // 2, POSITION_BYTES - 1):
            prefetch_byte(positions, POSITION_BYTES * coming + offset)
        mirror(positions[sample].board, image)
        set_state(image if mirrored[row] else positions[sample].board, position)
        write_features(position, features)
        board_plane = _append_board_planes(features, row, board_plane, input1)
        hand_plane = _append_hand_planes(features, hand_places, row, hand_plane, input2)
        _write_legal(moves, list_moves(position, moves), legal[POLICY_LABELS * row :])
        _write_policy(target, mirrored[row], policy[POLICY_LABELS * row :])
        for age in range(HISTORY_PLIES):
            move = positions[sample].history[age]
            history[HISTORY_PLIES * row + age] = MIRRORED_HISTORY[move] if mirrored[row] else move
    _finish_planes(input1, board_plane)
    _finish_planes(input2, hand_plane)
    _finish_streaming()
