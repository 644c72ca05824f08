"""The replay window: the newest samples, in rings that are allocated once.

A draw touches only the rows that it picks, so it costs the same whatever the window's size.
"""

from bisect import bisect_left

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.model.encoded import Encoded
from kifumill_core.replay.samples import POSITION_BYTES, Samples, encode, take
from kifumill_core.run.memory import WINDOW_POSITION_BYTES, Need, require_memory
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.system.errors import KifumillError

_GROWTH = 0.4
"""KataGo's beta: what the window gains for each new position when it starts to slide."""
_POLICY_ENTRIES = 64
"""Room for each position's policy target. While they average more, fewer positions fit."""


def window_size(settings: LearnerSettings, run_positions: int) -> int:
    """Everything at first, then a power of the run's length (Wu, 2019, appendix C)."""
    start, exponent = settings.min_window, settings.window_exponent
    grown = start * (1 + _GROWTH * ((run_positions / start) ** exponent - 1) / exponent)
    return min(run_positions, max(start, int(grown)), settings.max_window)


class Window:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.limit = capacity
        """Draws come from at most this many of the newest samples."""
        self._added = self._oldest = self._entries = 0  # since the start: they only grow
        size = capacity * WINDOW_POSITION_BYTES
        require_memory([Need(size, f"a window of {capacity:,} positions", "the window's size")])
        try:
            # `full` touches every page now, so memory is flat from the start of a run.
            self._ring = Samples(
                np.full((capacity, POSITION_BYTES), 0, np.uint8),
                np.full(capacity, 0, np.float32),
                np.full(capacity, 0, np.float32),
                np.full(capacity, 0, np.uint16),
                np.full(capacity, 0, np.int64),
                np.full((capacity * _POLICY_ENTRIES + MAX_MOVES, 2), 0, np.uint16),
            )
        except MemoryError:
            raise KifumillError(
                f"no memory for a window of {capacity:,} positions: lower learner.max_window"
            ) from None

    def __len__(self) -> int:
        return min(self._added - self._oldest, self.limit)

    @property
    def is_full(self) -> bool:
        return self._oldest > 0 or self._added == self.capacity

    def add(self, samples: Samples) -> None:
        newest_entries = np.cumsum(samples.policy_counts[::-1][: self.capacity], dtype=np.int64)
        fit = int(np.searchsorted(newest_entries, len(self._ring.policy), "right"))
        if fit < samples.rows:
            self._oldest = self._added = self._added + samples.rows - fit
            samples = take(samples, np.arange(samples.rows - fit, samples.rows))
        if samples.rows == 0:
            return
        placed = samples._replace(policy_starts=samples.policy_starts + self._entries)
        for name in Samples._fields[:-1]:  # all but `policy` have a row for each position
            _write_around(getattr(self._ring, name), self._added, getattr(placed, name))
        self._added += samples.rows
        _write_around(self._ring.policy, self._entries, samples.policy)
        self._entries += len(samples.policy)
        self._forget_overwritten()

    def draw(self, rows: int, rng: np.random.Generator, mirror: bool) -> Encoded:
        """A uniform sample, with replacement."""
        mirrored = rng.random(rows) < (0.5 if mirror else 0.0)
        return self._encode(rng.integers(len(self), size=rows), mirrored)

    def without_mirroring(self, rows: int, size: int, rng: np.random.Generator) -> list[Encoded]:
        """Up to `rows` different samples as they were played, in minibatches of `size`."""
        ages = rng.choice(len(self), min(rows, len(self)), replace=False)
        parts = [ages[start : start + size] for start in range(0, len(ages), size)]
        return [self._encode(part, np.zeros(len(part), np.bool_)) for part in parts]

    def _encode(self, ages: np.ndarray, mirrored: np.ndarray) -> Encoded:
        return encode(take(self._ring, (self._added - 1 - ages) % self.capacity), mirrored)

    def _forget_overwritten(self) -> None:
        """Pass over the rows whose own place, or whose policy target, has been written over."""
        starts, first_entry = self._ring.policy_starts, self._entries - len(self._ring.policy)
        rows = range(max(self._oldest, self._added - self.capacity), self._added)
        lost = bisect_left(rows, first_entry, key=lambda row: starts[row % self.capacity])
        self._oldest = rows.start + lost


def _write_around(ring: np.ndarray, position: int, rows: np.ndarray) -> None:
    start = position % len(ring)
    fit = min(len(rows), len(ring) - start)
    ring[start : start + fit] = rows[:fit]
    ring[: len(rows) - fit] = rows[fit:]
