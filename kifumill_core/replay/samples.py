"""Training samples: a game's positions packed once with their targets, and encoded when drawn."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.network.encoded import Encoded
from kifumill_core.records.game import Game
from kifumill_core.records.game_columns import GameColumns
from kifumill_core.records.legality import check_game
from kifumill_core.replay.game_moves import GameMoves, moves_of_batches, moves_of_games
from kifumill_core.replay.unrolling import POSITION, Unrolled, UnsoundGameError, unroll
from kifumill_core.shogi.encoding import MIRRORED_LABELS, PACKED_BYTES, encode_positions
from kifumill_core.shogi.leaves import HISTORY_OFFSET, POLICY_LABELS, new_leaves
from kifumill_core.system.errors import KifumillError

POSITION_BYTES = POSITION.itemsize
MIRRORED_HISTORY = np.append(0, MIRRORED_LABELS + 1).astype(np.uint16)
"""What an entry of a history becomes once left and right are swapped."""


class Samples(NamedTuple):
    """Columns with one row a position. Chances are for the side to move, and NaN when absent."""

    positions: NDArray[np.uint8]  # (rows, POSITION_BYTES): the packed board, then its latest moves
    results: NDArray[np.float32]  # 1, 0.5 or 0
    search_values: NDArray[np.float32]
    leads: NDArray[np.int8]  # (rows, 3), as in `Encoded`
    policy_counts: NDArray[np.uint16]  # at least 1
    policy_starts: NDArray[np.int64]  # a row's first entry in `policy`, which wraps around
    policy: NDArray[np.uint16]  # (entries, 2): label and weight

    @property
    def rows(self) -> int:
        return len(self.results)


def _label_indices(labels: NDArray[np.uint16], counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """Where ragged rows of labels fall in a flattened array of (rows, 2187)."""
    row_starts = np.repeat(np.arange(len(counts)) * POLICY_LABELS, counts)
    return row_starts + labels[: len(row_starts)]


def id_fractions(ids: Sequence[str], purpose: str) -> NDArray[np.float64]:
    """Numbers in [0, 1) that depend on the games' ids alone: splits by them never change."""
    hashes = (hashlib.blake2b(f"{purpose} {each}".encode(), digest_size=4) for each in ids)
    return np.frombuffer(b"".join(each.digest() for each in hashes), ">u4") / 2**32


def game_samples(games: Sequence[Game], value_horizon: float = 0) -> Samples:
    """The plies that are for training, in order. See `unroll` for their targets."""
    return as_samples(unroll_games(games, value_horizon))


def unroll_games(games: Sequence[Game], value_horizon: float) -> Unrolled:
    """Raises KifumillError on an unsound game."""
    return _unroll_or_name_fault(moves_of_games(games), value_horizon, lambda: games)


def unroll_batches(
    batches: Sequence[GameColumns], wanted: NDArray[np.bool_], value_horizon: float
) -> Unrolled:
    """`unroll_games` with no `Game` made. `wanted` has an entry for each game of the batches."""

    def games() -> list[Game]:
        return [game for batch in batches for game in batch.games()]

    return _unroll_or_name_fault(moves_of_batches(batches, wanted), value_horizon, games)


def _unroll_or_name_fault(
    moves: GameMoves, value_horizon: float, games: Callable[[], Sequence[Game]]
) -> Unrolled:
    try:
        return unroll(moves, value_horizon)
    except UnsoundGameError as error:
        game = games()[error.index]
    check_game(game)  # which names the fault
    raise KifumillError(f"game {game.id} cannot be replayed: run `kifumill verify`")


def as_samples(unrolled: Unrolled, both_values: bool = False) -> Samples:
    """The same rows, in the form that a window keeps. Their search values look ahead.

    With `both_values`, those are (rows, 2): as the games have them, and looking ahead.
    """
    positions, results, values, ahead, leads, counts, policy = unrolled
    packed = positions.view(np.uint8).reshape(-1, POSITION_BYTES)
    searched = np.column_stack([values, ahead]) if both_values else ahead
    return Samples(packed, results, searched, leads, counts, _starts(counts), policy)


def newest(samples: Samples, rows: int) -> Samples:
    """The last `rows` rows, or all if there are no more."""
    if rows >= samples.rows:
        return samples
    return take(samples, np.arange(samples.rows - rows, samples.rows))


def cut(samples: Samples, start: int, end: int) -> Samples:
    """A view of the rows from `start` up to `end`, of samples that do not wrap around."""
    counts, starts = samples.policy_counts[start:end], samples.policy_starts[start:end]
    first, last = (starts[0], starts[-1] + counts[-1]) if len(starts) else (0, 0)
    return Samples(
        samples.positions[start:end],
        samples.results[start:end],
        samples.search_values[start:end],
        samples.leads[start:end],
        counts,
        starts - first,
        samples.policy[first:last],
    )


def take(samples: Samples, rows: NDArray[np.integer]) -> Samples:
    """A copy of some rows, with their policy entries back to back."""
    counts = samples.policy_counts[rows]
    policy = np.empty((counts.sum(dtype=np.int64), 2), np.uint16)
    _gather_policies(
        _as_words(samples.policy), samples.policy_starts[rows], counts, _as_words(policy)
    )
    return Samples(
        samples.positions.take(rows, axis=0),
        samples.results[rows],
        samples.search_values.take(rows, axis=0),
        samples.leads.take(rows, axis=0),
        counts,
        _starts(counts),
        policy,
    )


def _as_words(policy: NDArray[np.uint16]) -> NDArray[np.uint32]:
    return policy.reshape(-1).view(np.uint32)


@kernel
def _gather_policies(ring: Any, starts: Any, counts: Any, out: Any) -> None:
    at, size = np.uint64(0), np.uint64(len(ring))
    for row in range(len(starts)):
        first, count = np.uint64(starts[row] % len(ring)), np.uint64(counts[row])
        before_the_end = min(count, size - first)
        for index in range(before_the_end):
            out[at + index] = ring[first + index]
        for index in range(before_the_end, count):
            out[at + index] = ring[index - before_the_end]
        at += count


def concatenate(parts: Sequence[Samples]) -> Samples:
    """Join results of `take` or `cut`."""
    joined = Samples(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    return joined._replace(policy_starts=_starts(joined.policy_counts))


def encode(samples: Samples, mirrored: NDArray[np.bool_]) -> Encoded:
    """Features, legal moves and targets for a result of `take`, mirrored where asked."""
    leaves = new_leaves(samples.rows)
    encode_positions(samples.positions[:, :PACKED_BYTES], mirrored, leaves)
    history = samples.positions[:, PACKED_BYTES:].view(np.uint16)
    history = np.where(mirrored[:, None], MIRRORED_HISTORY[history], history)
    leaves.features[:, HISTORY_OFFSET:] = history.view(np.uint8)
    counts = samples.policy_counts
    labels, weights = samples.policy[:, 0], samples.policy[:, 1].astype(np.float32)
    labels = np.where(np.repeat(mirrored, counts), MIRRORED_LABELS[labels], labels)
    return Encoded(
        leaves.features,
        _label_indices(leaves.labels, np.diff(leaves.offsets)),
        _label_indices(labels, counts),
        weights / np.repeat(np.maximum(np.add.reduceat(weights, samples.policy_starts), 1), counts),
        samples.results,
        samples.search_values,
        samples.leads,
    )


def encode_in_order(samples: Samples, size: int) -> Iterator[Encoded]:
    """All the samples as they were played, in minibatches of `size` and a last smaller one."""
    for start in range(0, samples.rows, size):
        part = take(samples, np.arange(start, min(start + size, samples.rows)))
        yield encode(part, np.zeros(part.rows, np.bool_))


def _starts(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.cumsum(counts, dtype=np.int64) - counts
