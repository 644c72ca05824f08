"""The compiled steps of a shuffle: draw the keys, and order a bucket by them.

Each record that is kept gets a random 63-bit key, and the output is in the order of the keys. The
key comes from the record's number, or with `--unique` and `--average` from its position, which
brings its copies together. So the result does not depend on the number of buckets.
"""

from kifumill.data.positions.buckets import ENTRY_WORDS, KEY
from kifumill.data.positions.identity import POSITIVE
from kifumill_core.formats.teacher.huffman import Words
from kifumill_core.jit import kernel
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.primitives import prefetch

_LOOK_AHEAD = 16


@kernel
def draw_keys(seed: int, first: int, keys: Words) -> None:
    """Fill in the keys of the records from number `first` on."""
    for index in range(len(keys)):
        keys[index] = mix(mix(seed, first + index), first + index) & POSITIVE


@kernel
def rank(entries: Words, order: Words, mask: int) -> None:
    """Fill `order` with numbers that sort quickly: a key, with its entry's index under `mask`."""
    for index in range(len(order)):
        order[index] = entries[index, KEY] & ~mask | index


@kernel
def settle(entries: Words, order: Words, mask: int) -> None:
    """Turn a sorted `order` from `rank` into indices by whole keys, the earlier of equals first."""
    tie_start, tie = 0, -1
    for ranked in range(len(order)):
        index, place = order[ranked] & mask, ranked
        if order[ranked] & ~mask != tie:
            tie, tie_start = order[ranked] & ~mask, ranked
        while place > tie_start and entries[order[place - 1], KEY] > entries[index, KEY]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = index


@kernel
def gather(entries: Words, order: Words, block: Words) -> None:
    """Copy the entries that `order` names to the start of `block`."""
    flat = entries.reshape(-1)
    for place in range(len(order)):
        ahead = order[min(place + _LOOK_AHEAD, len(order) - 1)] * ENTRY_WORDS
        prefetch(flat, ahead)
        prefetch(flat, ahead + KEY)
        for word in range(ENTRY_WORDS):
            block[place, word] = entries[order[place], word]
