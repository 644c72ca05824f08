"""A minibatch as a network reads it: packed features, and targets that are still sparse."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.shogi.leaves import POLICY_LABELS

LEAD_PLIES = (0, 2, 8)
"""How far ahead of a sample its material lead is known."""
NO_LEAD = -128
"""Stands for a lead after the record's end."""
_PAWNS_A_LOGIT = np.array([12, 12, 4, 6], np.float32)


class Choices(NamedTuple):
    """For each sample, a distribution over some outputs. An index is row * outputs + output."""

    shape: tuple[int, int]
    """(rows, outputs)."""
    allowed_indices: NDArray[np.int64]
    indices: NDArray[np.int64]
    weights: NDArray[np.float32]
    """In step with `indices`. A row's weights sum to 1, or to 0 if it has no target."""

    @property
    def target_count(self) -> int:
        """The rows that have a target."""
        return round(self.weights.sum(dtype=np.float64))

    def softened(self, temperature: float) -> "Choices":
        """With each weight raised to the power of 1 / `temperature`."""
        powers, rows = self.weights ** np.float32(1 / temperature), self.indices // self.shape[1]
        totals = np.maximum(np.bincount(rows, powers), 1)  # at least 1 in a row with a target
        return self._replace(weights=(powers / totals[rows]).astype(np.float32))

    def allowed(self, xp: Any = np) -> Any:
        """Booleans of `shape`, built by NumPy or CuPy."""
        allowed = xp.zeros(self.shape[0] * self.shape[1], np.bool_)
        allowed[xp.asarray(self.allowed_indices)] = True
        return allowed.reshape(self.shape)

    def probabilities(self, xp: Any = np) -> Any:
        """Floats of `shape`, built by NumPy or CuPy."""
        probabilities = xp.zeros(self.shape[0] * self.shape[1], np.float32)
        probabilities[xp.asarray(self.indices)] = xp.asarray(self.weights)
        return probabilities.reshape(self.shape)


class Encoded(NamedTuple):
    """One row a sample. Chances are for the side to move, and NaN where absent."""

    features: NDArray[np.uint8]  # (rows, FEATURE_BYTES)
    legal_indices: NDArray[np.int64]  # row * 2187 + label
    policy_indices: NDArray[np.int64]
    policy_weights: NDArray[np.float32]
    results: NDArray[np.float32]  # (rows,): 1, 0.5 or 0
    search_values: NDArray[np.float32]  # (rows,)
    leads: NDArray[np.int8]  # (rows, 3): in pawns, at each of `LEAD_PLIES`, or `NO_LEAD`

    @property
    def rows(self) -> int:
        return len(self.features)

    @property
    def moves(self) -> Choices:
        """The policy target, among the legal moves."""
        shape = self.rows, POLICY_LABELS
        return Choices(shape, self.legal_indices, self.policy_indices, self.policy_weights)

    def split(self, count: int) -> list["Encoded"]:
        """The samples in order, in `count` pieces whose sizes differ by at most one."""
        if count == 1:
            return [self]
        bounds = (self.rows * index // count for index in range(count + 1))
        return [self._piece(start, end) for start, end in pairwise(bounds)]

    def _piece(self, start: int, end: int) -> "Encoded":
        first, last, rows = start * POLICY_LABELS, end * POLICY_LABELS, slice(start, end)
        legal, targets = (
            (first <= indices) & (indices < last)
            for indices in (self.legal_indices, self.policy_indices)
        )
        return Encoded(
            self.features[rows],
            self.legal_indices[legal] - first,
            self.policy_indices[targets] - first,
            self.policy_weights[targets],
            self.results[rows],
            self.search_values[rows],
            self.leads[rows],
        )

    def legal(self) -> NDArray[np.bool_]:
        """(rows, 2187)."""
        return self.moves.allowed()

    def policy(self) -> NDArray[np.float32]:
        """(rows, 2187)."""
        return self.moves.probabilities()

    def value_targets(self, search_share: float) -> NDArray[np.float32]:
        """(rows,): the result and the search value mixed, or the one that exists, or NaN."""
        mixed = (1 - search_share) * self.results + search_share * self.search_values
        return np.where(np.isnan(mixed), np.fmax(self.results, self.search_values), mixed)

    def material_targets(self) -> NDArray[np.float32]:
        """(rows, 4): the two later leads and their changes from now, squashed to chances."""
        leads = np.where(self.leads == NO_LEAD, np.float32("nan"), self.leads)
        logits = np.hstack([leads[:, 1:], leads[:, 1:] - leads[:, :1]]) / _PAWNS_A_LOGIT
        return 1 / (1 + np.exp(-logits))
