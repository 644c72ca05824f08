"""The replay window: the newest samples, in rings that are allocated once.

A draw touches only the rows that it picks, so it costs the same whatever the window's size.
Any thread may add and draw.
"""

import threading
from bisect import bisect_left

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import LEAD_PLIES, Encoded
from kifumill_core.replay.samples import (
    POSITION_BYTES,
    Samples,
    encode,
    encode_in_order,
    newest,
    take,
)
from kifumill_core.run.memory import WINDOW_POSITION_BYTES
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.system.allocator import take_pages
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import Need, require_memory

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
    """Room for `capacity` samples. When it is full, new ones push the oldest out."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.limit = capacity
        """Draws come from at most this many of the newest samples."""
        self.is_full = False
        self._lock = threading.Lock()
        # Rows and policy entries are numbered without end, and lie at their number modulo a ring.
        self._added = self._oldest = self._entries = 0
        size = capacity * WINDOW_POSITION_BYTES
        require_memory([Need(size, f"a window of {capacity:,} positions", "the window's size")])
        try:
            self._ring = Samples(
                np.zeros((capacity, POSITION_BYTES), np.uint8),
                np.zeros(capacity, np.float32),
                np.zeros(capacity, np.float32),
                np.zeros((capacity, len(LEAD_PLIES)), np.int8),
                np.zeros(capacity, np.uint16),
                np.zeros(capacity, np.int64),
                np.zeros((capacity * _POLICY_ENTRIES + MAX_MOVES, 2), np.uint16),
            )
        except MemoryError:
            raise KifumillError(
                f"no memory for a window of {capacity:,} positions: lower learner.max_window"
            ) from None
        self.paging = take_pages(self._ring)
        """Ends once the system has given the window all its memory."""

    def __len__(self) -> int:
        return min(self._added - self._oldest, self.limit)

    def add(self, samples: Samples) -> None:
        """Put samples, oldest first, after all that the window holds."""
        kept = _newest_that_fit(samples, self.capacity, len(self._ring.policy))
        with self._lock:
            if kept.rows < samples.rows:
                self._oldest, self.is_full = self._added, True
            self._write(kept, self._added, self._entries)
            self._added, self._entries = self._added + kept.rows, self._entries + len(kept.policy)
            self._forget_overwritten()

    def add_older(self, samples: Samples) -> None:
        """Put samples before all that the window holds: the newest of them that still fit."""
        with self._lock:
            if self.is_full:
                return
            held = self._added - self._oldest
            first = int(self._ring.policy_starts[self._oldest % self.capacity]) if held else 0
            entries = len(self._ring.policy) - (self._entries - first)
            kept = _newest_that_fit(samples, self.capacity - held, entries)
            self._write(kept, self._oldest - kept.rows, first - len(kept.policy))
            self._oldest -= kept.rows
            self.is_full = kept.rows < samples.rows or held + kept.rows == self.capacity

    def draw(self, rows: int, rng: np.random.Generator, mirror: bool) -> Encoded:
        """A uniform sample, with replacement. With `mirror`, half of it is mirrored."""
        mirrored = rng.random(rows) < (0.5 if mirror else 0.0)
        with self._lock:
            samples = self._take(rng.integers(len(self), size=rows))
        return encode(samples, mirrored)

    def without_mirroring(self, rows: int, size: int, rng: np.random.Generator) -> list[Encoded]:
        """Up to `rows` different samples as they were played, in minibatches of `size`."""
        with self._lock:
            samples = self._take(rng.choice(len(self), min(rows, len(self)), replace=False))
        return list(encode_in_order(samples, size))

    def _take(self, ages: np.ndarray) -> Samples:
        return take(self._ring, (self._added - 1 - ages) % self.capacity)

    def _write(self, samples: Samples, row: int, entry: int) -> None:
        placed = samples._replace(policy_starts=samples.policy_starts + entry)
        for name in Samples._fields[:-1]:  # all but `policy` have a row for each position
            _write_around(getattr(self._ring, name), row, getattr(placed, name))
        _write_around(self._ring.policy, entry, samples.policy)

    def _forget_overwritten(self) -> None:
        """Pass over the rows whose own place, or whose policy target, has been written over."""
        starts, first_entry = self._ring.policy_starts, self._entries - len(self._ring.policy)
        rows = range(max(self._oldest, self._added - self.capacity), self._added)
        lost = bisect_left(rows, first_entry, key=lambda row: starts[row % self.capacity])
        self.is_full |= lost > 0 or len(rows) == self.capacity
        self._oldest = rows.start + lost


def _newest_that_fit(samples: Samples, rows: int, entries: int) -> Samples:
    newest_entries = np.cumsum(samples.policy_counts[::-1][:rows], dtype=np.int64)
    return newest(samples, int(np.searchsorted(newest_entries, entries, "right")))


def _write_around(ring: np.ndarray, position: int, rows: np.ndarray) -> None:
    start = position % len(ring)
    fit = min(len(rows), len(ring) - start)
    ring[start : start + fit] = rows[:fit]
    ring[: len(rows) - fit] = rows[fit:]
