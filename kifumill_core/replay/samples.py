"""Training samples: a game's positions packed once with their targets, and encoded when drawn."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.model.encoded import Encoded
from kifumill_core.records.game import Game
from kifumill_core.records.legality import pack_game
from kifumill_core.shogi.encoding import MIRRORED_LABELS, PACKED_BYTES, encode_positions
from kifumill_core.shogi.history import game_histories
from kifumill_core.shogi.leaves import HISTORY_OFFSET, HISTORY_PLIES, POLICY_LABELS, new_leaves

POSITION_BYTES = PACKED_BYTES + 2 * HISTORY_PLIES
_MIRRORED_HISTORY = np.append(0, MIRRORED_LABELS + 1).astype(np.uint16)


class Samples(NamedTuple):
    """Columns with one row a position. Chances are for the side to move, and NaN when absent."""

    positions: NDArray[np.uint8]  # (rows, POSITION_BYTES): the packed board, then its latest moves
    results: NDArray[np.float32]  # 1, 0.5 or 0
    search_values: NDArray[np.float32]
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
    """The plies that are for training. One with no policy target teaches the move played.

    A position without a move gets a single entry of weight 0, so its policy target is all zeros.
    """
    packed = [pack_game(game) for game in games]
    positions, played, labels, turns = (np.concatenate(part) for part in zip(*packed, strict=True))
    plies = [len(game) for game in games]
    black_results = np.repeat(np.array([_black_result(game) for game in games], np.float32), plies)
    offsets = [game.policy_offsets for game in games]
    counts = np.concatenate([ends[1:] - ends[:-1] for ends in offsets])
    weights = np.concatenate([game.policy_weights for game in games])
    values = [
        _values_ahead(game, part.turns, value_horizon) if value_horizon else game.search_values
        for game, part in zip(games, packed, strict=True)
    ]
    has_move = np.concatenate([game.move_codes for game in games]) != 0
    samples = Samples(
        np.hstack([positions, game_histories(played, plies).view(np.uint8)]),
        np.where(turns == 0, black_results, 1 - black_results),
        np.concatenate(values),
        np.maximum(counts, 1).astype(np.uint16),
        np.where(counts > 0, _starts(counts), len(labels) + np.arange(len(played))),
        np.column_stack([np.append(labels, played), np.append(weights, has_move)]),
    )
    return take(samples, np.flatnonzero(np.concatenate([game.full_search for game in games])))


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
    )


def _values_ahead(game: Game, turns: NDArray[np.uint8], horizon: float) -> NDArray[np.float32]:
    """TD(lambda) means of each ply's search value and the later ones, ending in the result.

    A record whose ending is unknown may stop long before its result, so that is left out.
    """
    later_share = horizon / (horizon + 1)
    for_black = np.where(turns == 0, game.search_values, 1 - game.search_values).tolist()
    mean = math.nan if game.ending == "unknown" else _black_result(game)
    for ply in reversed(range(len(game))):
        if not math.isnan(value := for_black[ply]):
            mean = value if math.isnan(mean) else value + later_share * (mean - value)
        for_black[ply] = mean
    means = np.array(for_black, np.float32)
    return np.where(turns == 0, means, 1 - means)


def _starts(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.cumsum(counts, dtype=np.int64) - counts


def _black_result(game: Game) -> float:
    if not game.has_result:
        return np.nan
    return {"black": 1.0, None: 0.5, "white": 0.0}[game.winner]
