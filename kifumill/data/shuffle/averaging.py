"""`--average`: merging the records of a position into one, with their mean value and policy.

As in dlshogi, the means are of the chances to win, of the results, and of each record's visits as
shares of their sum. A record without visit counts gives all its share to its move.
"""

import numpy as np
from numpy.typing import NDArray

from kifumill.data.positions.buckets import records_in, visits_at
from kifumill_core.formats.scores import CERTAIN
from kifumill_core.formats.teacher.hcpe3 import MOST_CANDIDATES
from kifumill_core.formats.teacher.huffman import Words
from kifumill_core.formats.teacher.plies import ONE_MOVE_GAMES, Visits, places_within
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.records.game import POLICY_TOTAL

AVERAGING_BYTES, SHARE_BYTES = 120, 80
"""Of memory at worst: for each record of a bucket, and for each of its moves with a share."""
_MOVE_BITS = 16
_LEAST_PENDING = 1 << 14
_HEAD_START = 1 + 1e-6  # for the first record's moves, so that they win ties
_BLACK_LEADS = np.array([0, 1, -1, 0.0])  # by winner

Floats = NDArray[np.float64]


class Averages:
    """Sums over the repeated positions of one bucket, by the slots of a `Distinct`."""

    def __init__(self, known: PositionFormat, scale: float, slots: int) -> None:
        self._format, self._scale = known, scale
        # Both chances are summed, since 1 less the one would lose the digits of a large score.
        self._wins, self._losses, self._black_leads = np.zeros((3, slots))
        self._keys, self._shares = [np.zeros(0, np.int64)], [np.zeros(0)]
        """Pairs of a slot and a move, in one number. The first array is sorted, with no repeat."""
        self._pending = 0

    def add(self, entries: Words, slots: Words, visits: Visits, weight: float = 1) -> None:
        """Count records that are not the first of their position. `weight` is their policy's."""
        if len(slots) and slots.max() >= len(self._wins):
            sums = self._wins, self._losses, self._black_leads
            self._wins, self._losses, self._black_leads = np.pad(sums, [(0, 0), (0, slots.max())])
        records = records_in(entries, self._format)
        scores = records["score"].astype(np.float64)
        logits = np.where(
            np.abs(scores) >= CERTAIN, np.copysign(np.inf, scores), scores / self._scale
        )
        with np.errstate(over="ignore"):
            np.add.at(self._wins, slots, 1 / (1 + np.exp(-logits)))
            np.add.at(self._losses, slots, 1 / (1 + np.exp(logits)))
        np.add.at(self._black_leads, slots, _BLACK_LEADS[self._format.winners(records)])
        keys, shares = self._policy(records, slots, visits)
        self._keys.append(keys)
        self._shares.append(weight * shares)
        self._pending += len(keys)
        if self._pending > max(_LEAST_PENDING, 2 * len(self._keys[0])):
            self._sum_shares()

    def merge(self, entries: Words, visits: Visits, starts: Words) -> Visits:
        """Turn the first entry of each repeated position into the mean of all its records.

        `entries` and `starts`, which says where each one's `visits` begin, are by slot, and are
        changed in place. Gives the visits, with the merged ones after them.
        """
        is_repeated = self._wins + self._losses > 0
        slots = np.flatnonzero(is_repeated)
        merged = entries.take(slots, axis=0)
        records = records_in(merged, self._format)
        has_visits = self._format is ONE_MOVE_GAMES
        own = visits_at(visits, starts[slots], records["candidates"]) if has_visits else visits
        self.add(merged, slots, own, _HEAD_START)
        self._sum_shares()
        self._set_scores(records, slots)
        self._set_results(records, slots)
        owners = is_repeated.cumsum()[self._keys[0] >> _MOVE_BITS] - 1
        moves, shares = self._keys[0].astype(np.uint16), self._shares[0]
        _set_moves(records, owners, moves, shares)
        if has_visits:
            records["candidates"], rows = _as_visits(len(slots), owners, moves, shares)
            ends = len(visits) + records["candidates"].cumsum(dtype=np.int64)
            starts[slots], visits = ends - records["candidates"], np.concatenate([visits, rows])
        entries[slots] = merged
        return visits

    def _policy(self, records: Records, slots: Words, visits: Visits) -> tuple[Words, Floats]:
        if self._format is not ONE_MOVE_GAMES:
            has_move = self._format.moves(records) != 0
            keys = (slots << _MOVE_BITS | records["move"])[has_move]
            return keys, np.ones(len(keys))
        owners = np.arange(len(slots)).repeat(records["candidates"])
        totals = np.bincount(owners, visits[:, 1])
        return slots[owners] << _MOVE_BITS | visits[:, 0], visits[:, 1] / totals[owners]

    def _sum_shares(self) -> None:
        keys, shares = np.concatenate(self._keys), np.concatenate(self._shares)
        order = keys.argsort()
        keys = keys[order]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._keys, self._shares = [keys[firsts]], [np.add.reduceat(shares[order], firsts)]
        self._pending = 0

    def _set_scores(self, records: Records, slots: Words) -> None:
        """A position that all call a mate for the same side keeps its first score."""
        with np.errstate(divide="ignore"):
            means = self._scale * (np.log(self._wins[slots]) - np.log(self._losses[slots]))
        scores = np.rint(means).clip(1 - CERTAIN, CERTAIN - 1)
        records["score"] = np.where(np.isinf(means), records["score"], scores)

    def _set_results(self, records: Records, slots: Words) -> None:
        """A record has room for one result: a win for the side that won more often, or a draw."""
        leads = self._black_leads[slots]
        winners, results = (leads > 0) + 2 * (leads < 0), records["result"].copy()
        is_unchanged = self._format.winners(records) == winners  # and so keeps its ending
        self._format.set_winners(records, winners)
        records["result"][is_unchanged] = results[is_unchanged]


def _set_moves(records: Records, owners: Words, moves: NDArray[np.uint16], shares: Floats) -> None:
    """Give each record the move with its largest share."""
    largest = np.zeros(len(records))
    np.maximum.at(largest, owners, shares)
    best = np.flatnonzero(shares == largest[owners])
    best = best[np.diff(owners[best], prepend=-1) > 0]
    records["move"][owners[best]] = moves[best]


def _as_visits(
    count: int, owners: Words, moves: NDArray[np.uint16], shares: Floats
) -> tuple[Words, Visits]:
    """The candidates of `count` positions, and their visits, which sum to at most 65,535 each."""
    weights = (POLICY_TOTAL * (shares / np.bincount(owners, shares)[owners])).astype(np.uint16)
    owners, rows = owners[weights > 0], np.column_stack([moves, weights])[weights > 0]
    fits = places_within(np.bincount(owners)) < MOST_CANDIDATES  # more would not all be legal
    return np.bincount(owners[fits], minlength=count), rows[fits]
