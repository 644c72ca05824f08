"""The compiled steps of a shuffle: judge records, deal them into buckets, and order a bucket.

Each record that is kept gets a random 63-bit key, and the output is in the order of the keys. The
key comes from the record's number, or with `--unique` from its position, which brings duplicates
together. A bucket is a range of keys. So the result does not depend on the number of buckets.

A record travels as an *entry* of six words: up to 40 bytes, then its key.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.data.shuffle.identity import (
    WORDS,
    Steps,
    Words,
    hash_identity,
    identify,
    new_identity,
    place_in,
    same_identity,
)
from kifumill_core.formats.teacher.huffman import Bytes, Codec, decode_row
from kifumill_core.formats.teacher.screening import has_squares
from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.primitives import prefetch
from kifumill_core.shogi.board import NO_MOVE, new_board, target_of, turn_round
from kifumill_core.shogi.board_state import new_board_state, set_state

ENTRY_WORDS = 6
ENTRY_BYTES = 8 * ENTRY_WORDS
KEY = 5
MOST_RECORD_BYTES = 8 * KEY
KEPT, DAMAGED, SCORE, IN_CHECK, CAPTURE, EXCLUDED, DUPLICATE = range(7)
"""What became of a record. The first reason that applies is the one that counts."""

_POSITIVE = (1 << 63) - 1
_LOOK_AHEAD = 16


class Filters(NamedTuple):
    """The seed, and which records a shuffle drops."""

    seed: int
    unique: bool
    skip_checks: bool
    skip_captures: bool
    max_score: int
    """Negative for no bound."""
    score_at: int
    """The offset of the score in a record."""


class Entries(NamedTuple):
    """Two views of the same memory."""

    words: Words
    """(n, 6)."""
    bytes: Bytes
    """(n, 48)."""


def new_entries(count: int) -> Entries:
    """Zeroed room for `count` entries, seen as words and as bytes."""
    words = np.zeros((count, ENTRY_WORDS), np.int64)
    return Entries(words, words.view(np.uint8))


@inline
def _tactics(codec: Codec, row: Bytes, move: int, hands: Bytes, filters: Filters) -> int:
    """IN_CHECK, CAPTURE or KEPT, for a sound position and its Apery move."""
    board, state = new_board(), new_board_state()
    decode_row(codec, row, board.squares, hands)
    captures = move != NO_MOVE and has_squares(move) and board.squares[target_of(move)] != 0
    if filters.skip_checks:
        if row[0] & 1:
            turn_round(board, board)
        set_state(board, state)
        if state.checkers:
            return IN_CHECK
    return CAPTURE if filters.skip_captures and captures else KEPT


@kernel
def judge(
    codec: Codec,
    steps: Steps,
    filters: Filters,
    excluded: Words,
    block: Entries,
    first: int,
    fates: Bytes,
    moves: NDArray[np.uint16],
    hands: Bytes,
) -> None:
    """Give each entry of `block` its fate and its key. `first` numbers the first over all files.

    `excluded` is a hash set of identities, or has no rows. `moves` has each entry's Apery code, and
    is only read with `skip_captures`.
    """
    identity = new_identity()
    for index in range(len(fates)):
        row, words, fate = block.bytes[index], block.words[index], KEPT
        score = np.int16(row[filters.score_at] | row[filters.score_at + 1] << 8)
        if not identify(steps, row, words, identity):
            fate = DAMAGED
        elif 0 <= filters.max_score < abs(np.int64(score)):
            fate = SCORE
        elif filters.skip_checks or filters.skip_captures:
            move = signed(moves[index]) if filters.skip_captures else NO_MOVE
            fate = _tactics(codec, row, move, hands, filters)
        if fate == KEPT and len(excluded) and excluded[place_in(excluded, identity), 4]:
            fate = EXCLUDED
        fates[index], number = fate, first + index
        if filters.unique:
            words[KEY] = hash_identity(identity, filters.seed) & _POSITIVE
        else:
            words[KEY] = mix(mix(filters.seed, number), number) & _POSITIVE


@kernel
def exclude(steps: Steps, block: Entries, count: int, table: Words) -> int:
    """Add the first `count` entries to a hash set of identities. Gives how many are damaged."""
    identity, damaged = new_identity(), 0
    for index in range(count):
        if not identify(steps, block.bytes[index], block.words[index], identity):
            damaged += 1
            continue
        place = place_in(table, identity)
        for word in range(WORDS):
            table[place, word] = identity[word]
    return damaged


@kernel
def deal(block: Words, fates: Bytes, start: int, buffers: Words, filled: Words) -> tuple[int, int]:
    """Copy the kept entries from `start` on to their buckets' `buffers`, (buckets, room, 6).

    Gives the entry to go on from, and the bucket whose buffer is full, or -1 at the block's end.
    """
    for index in range(start, len(fates)):
        if fates[index] == KEPT:
            bucket = (block[index, KEY] >> 32) * len(buffers) >> 31
            place = filled[bucket]
            for word in range(ENTRY_WORDS):
                buffers[bucket, place, word] = block[index, word]
            filled[bucket] = place + 1
            if place + 1 == buffers.shape[1]:
                return index + 1, bucket
    return len(fates), -1


@kernel
def rank(entries: Words, order: Words, mask: int) -> None:
    """Fill `order` with numbers that sort quickly: a key, with its entry's index under `mask`."""
    for index in range(len(order)):
        order[index] = entries[index, KEY] & ~mask | index


@inline
def _same_position(steps: Steps, entries: Entries, first: int, second: int) -> bool:
    one, other = new_identity(), new_identity()
    identify(steps, entries.bytes[first], entries.words[first], one)
    identify(steps, entries.bytes[second], entries.words[second], other)
    return same_identity(one, other)


@kernel
def settle(steps: Steps, entries: Entries, order: Words, mask: int, unique: bool) -> int:
    """Turn a sorted `order` from `rank` into indices by whole keys, and give how many remain.

    Of equal keys the earlier entry comes first. With `unique`, a position's later entries go.
    """
    keys, kept, tie_start, tie = entries.words[:, KEY], 0, 0, -1
    for ranked in range(len(order)):
        index = order[ranked] & mask
        if order[ranked] & ~mask != tie:
            tie, tie_start = order[ranked] & ~mask, kept
        place, repeated = kept, False
        for earlier in range(kept - 1, tie_start - 1, -1):
            if keys[order[earlier]] > keys[index]:
                place = earlier
            elif unique and keys[order[earlier]] == keys[index]:
                repeated |= _same_position(steps, entries, order[earlier], index)
        if not repeated:
            for later in range(kept, place, -1):
                order[later] = order[later - 1]
            order[place] = index
            kept += 1
    return kept


@kernel
def gather(entries: Words, order: NDArray[np.int64], block: Words) -> None:
    """Copy the entries that `order` names to the start of `block`."""
    flat = entries.reshape(-1)
    for place in range(len(order)):
        ahead = order[min(place + _LOOK_AHEAD, len(order) - 1)] * ENTRY_WORDS
        prefetch(flat, ahead)
        prefetch(flat, ahead + KEY)
        for word in range(ENTRY_WORDS):
            block[place, word] = entries[order[place], word]
