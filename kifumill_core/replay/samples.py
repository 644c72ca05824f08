"""Training samples: a game's positions packed once with their targets, and encoded when drawn."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.encoded import Encoded
from kifumill_core.records.game import Game
from kifumill_core.replay.unrolling import Unrolled, unroll
from kifumill_core.shogi.encoding import MIRRORED_LABELS, PACKED_BYTES, encode_positions
from kifumill_core.shogi.leaves import HISTORY_OFFSET, HISTORY_PLIES, POLICY_LABELS, new_leaves

POSITION_BYTES = PACKED_BYTES + 2 * HISTORY_PLIES
_MIRRORED_HISTORY = np.append(0, MIRRORED_LABELS + 1).astype(np.uint16)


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


def game_fraction(game: Game, purpose: str) -> float:
    """A number in [0, 1) that depends on the game's id alone: splits by it never change."""
    digest = hashlib.blake2b(f"{purpose} {game.id}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) / 2**32


def game_samples(games: Sequence[Game], value_horizon: float = 0) -> Samples:
    """The plies that are for training, in order. See `unroll` for their targets."""
    return as_samples(unroll(games, value_horizon))


def as_samples(unrolled: Unrolled) -> Samples:
    """The same rows, in the form that a window keeps."""
    boards, histories, results, values, leads, counts, policy = unrolled
    packed = boards.view(np.uint8).reshape(-1, PACKED_BYTES)
    positions = np.hstack([packed, histories.view(np.uint8)])
    return Samples(positions, results, values, leads, counts, _starts(counts), policy)


def newest(samples: Samples, rows: int) -> Samples:
    """The last `rows` rows, or all if there are no more."""
    if rows >= samples.rows:
        return samples
    return take(samples, np.arange(samples.rows - rows, samples.rows))


def take(samples: Samples, rows: NDArray[np.integer]) -> Samples:
    """A copy of some rows, with their policy entries back to back."""
    counts = samples.policy_counts[rows]
    starts = _starts(counts)
    entries = np.repeat(samples.policy_starts[rows] - starts, counts)
    entries += np.arange(len(entries))
    return Samples(
        samples.positions.take(rows, axis=0),
        samples.results[rows],
        samples.search_values[rows],
        samples.leads.take(rows, axis=0),
        counts,
        starts,
        samples.policy.take(entries % len(samples.policy), axis=0),
    )


def concatenate(parts: Sequence[Samples]) -> Samples:
    """Join results of `take`."""
    joined = Samples(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    return joined._replace(policy_starts=_starts(joined.policy_counts))


def encode(samples: Samples, mirrored: NDArray[np.bool_]) -> Encoded:
    """Features, legal moves and targets for a result of `take`, mirrored where asked."""
    leaves = new_leaves(samples.rows)
    encode_positions(samples.positions[:, :PACKED_BYTES], mirrored, leaves)
    history = samples.positions[:, PACKED_BYTES:].view(np.uint16)
    history = np.where(mirrored[:, None], _MIRRORED_HISTORY[history], history)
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
