"""Follows a growing run, newest games first.

A thread reads while the learner trains. It lists new batches by their headers, and keeps what is
unread as a stack of gaps. It always works on the top gap, from its newest batch backwards, so all
that enters the window is newer than what stays unread below. A gap is dropped once a whole window
of newer samples has come in.
"""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.replay.samples import Samples, newest
from kifumill_core.replay.window import window_size
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.reader import (
    StoredGameBatch,
    game_batches_backwards,
    read_game_batches,
)
from trainer.learner.feeds.feed import Feed, FeedState, Share

_READING_SECONDS = 0.25
"""Between two looks for new games."""
_GROUP_POSITIONS = 16_384
"""Small batches are read together, up to about this size."""

log = logging.getLogger(__name__)


class _Gap(NamedTuple):
    """Stored batches that are still to be read."""

    batches: Iterator[StoredGameBatch]
    """Newest first."""
    taken_before: int
    """The samples that the feed had taken in when the gap was found."""
    credited: int = 0
    """Batches up to this total of positions allowed their training before a restart."""
    is_oldest: bool = False
    """Whether it is older than everything in the window."""


class LiveFeed(Feed):
    """Minibatches from a window of a live run's newest samples."""

    def __init__(
        self, run: RunFolder, settings: LearnerSettings, state: FeedState, share: Share
    ) -> None:
        super().__init__(settings, state, share, settings.max_window)
        state.hold_out(settings.held_out)
        self._run = run
        self._last: StoredGameBatch | None = None
        """The newest batch that has been listed."""
        self._gaps: list[_Gap] = []
        self._taken = self._arrived = self._reported = 0
        self._reader: Future[None] = Future()

    @contextmanager
    def reading(self, stop: threading.Event) -> Iterator[None]:
        done = threading.Event()

        def read() -> None:
            while not done.is_set():
                if self.refresh():
                    done.wait(_READING_SECONDS)

        with ThreadPoolExecutor(1, "feed") as thread:
            self._reader = thread.submit(read)
            try:
                yield
            finally:
                done.set()

    def take_new_samples(self) -> int:
        if self._reader.done():
            self._reader.result()  # raises what ended it
        before, self._reported = self._reported, self._arrived
        return self._reported - before

    def is_ready(self) -> bool:
        enough = min(self._settings.start_positions, self._settings.min_window)
        return len(self.training) >= self.share.of(enough) or self.training.is_full

    def refresh(self) -> bool:
        """Look for new games, and read for a moment. True if nothing is left to read."""
        self._find_gaps()
        deadline = time.monotonic() + _READING_SECONDS
        while self._gaps:
            if self._read(self._gaps[-1], deadline):
                self._gaps.pop()
            if time.monotonic() > deadline:
                break
        self._gaps = [gap for gap in self._gaps if self._room_for(gap) > 0]
        return not self._gaps

    def _find_gaps(self) -> None:
        if self._last is not None and self._lost_place(self._last):
            log.warning("the shards have been replaced: reading the newest games again")
            self._last, self._gaps = None, []
        if self._last is None:
            batches = game_batches_backwards(self._run)
            if last := next(batches, None):
                gap = _Gap(chain([last], batches), self._taken, self._state.credited)
                self._add_gap(gap._replace(is_oldest=not self._taken), last)
            else:
                self._state.credited = 0
        elif new := list(read_game_batches(self._run, self._last.cursor, lazily=True)):
            self._add_gap(_Gap(reversed(new), self._taken), new[-1])

    def _lost_place(self, last: StoredGameBatch) -> bool:
        """A run that is restored from a backup uses its places again, and may end before ours."""
        if last.is_still_stored():
            return False
        return resume(self._run, last.cursor, last.seal).cursor != last.cursor

    def _add_gap(self, gap: _Gap, last: StoredGameBatch) -> None:
        self._gaps.append(gap)
        self._last, self._state.credited = last.loaded(), last.totals.positions
        self.run_positions = max(self.run_positions, last.totals.positions)
        self.training.limit = self.share.of(window_size(self._settings, self.run_positions))
        self.held_out.limit = self._held_out_size(self.training.limit)

    def _room_for(self, gap: _Gap) -> int:
        """How many of the gap's samples are among the newest that the window should hold."""
        return min(self.training.limit, self.training.capacity) - (self._taken - gap.taken_before)

    def _read(self, gap: _Gap, deadline: float) -> bool:
        """Take in the gap's newest samples, until `deadline`. True if the gap is done with."""
        parts: list[tuple[Samples, Samples]] = []
        arrived = 0
        while (room := self._room_for(gap)) > 0 and (group := _next_group(gap, room)):
            training, held_out = self._samples(batch.loaded() for batch in reversed(group))
            parts.append((newest(training, room), held_out))
            self._taken += min(room, training.rows)
            arrived += training.rows * (group[0].totals.positions > gap.credited)
            if time.monotonic() > deadline:
                break
        for training, held_out in parts if gap.is_oldest else reversed(parts):
            for window, samples in ((self.training, training), (self.held_out, held_out)):
                (window.add_older if gap.is_oldest else window.add)(samples)
        self._arrived += arrived
        return room <= 0 or not group


def _next_group(gap: _Gap, room: int) -> list[StoredGameBatch]:
    """The gap's next few batches, newest first. Either all are credited already, or none is."""
    group, positions = [], 0
    for batch in gap.batches:
        group.append(batch)
        positions += batch.positions
        total = batch.totals.positions
        if positions >= min(room, _GROUP_POSITIONS) or 0 < total - gap.credited <= batch.positions:
            break
    return group
