"""All the games that a run holds, for `kifumill train`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import takewhile

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.samples import Samples
from kifumill_core.replay.window import Window
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import Cursor, StoredGameBatch, read_game_batches, read_totals
from kifumill_core.system.errors import KifumillError
from trainer.learner.feeds.feed import Feed, FeedState, Share
from trainer.learner.prefetch import Prefetcher

_Part = tuple[Cursor, Samples, Samples]
"""The place after a stored batch, its samples to train on, and its held-out ones."""

log = logging.getLogger(__name__)


def archive_capacity(run: RunFolder, settings: LearnerSettings) -> int:
    """Twice the positions, so that a small run fits whole even with dense policy targets."""
    return max(1, min(2 * read_totals(run).positions, settings.max_window))


class ArchiveFeed(Feed):
    """If the run does not fit, the window slides round it: a sample in for each that is drawn."""

    def __init__(
        self, run: RunFolder, settings: LearnerSettings, state: FeedState, share: Share
    ) -> None:
        super().__init__(settings, state, share, archive_capacity(run, settings))
        state.hold_out(settings.held_out)
        self._run = run
        self.run_positions = state.archived = read_totals(run).positions
        self._sliding, self._owed = False, 0
        laps = self._laps()
        self._parts = Prefetcher(lambda: next(laps, None), ahead=1)

    @contextmanager
    def reading(self, stop: threading.Event) -> Iterator[None]:
        log.info("loading %s", f"up to {self.training.capacity:,} positions")
        self._fill(stop)
        if not len(self.training) and len(self.held_out) and not stop.is_set():
            log.warning("every game fell to validation, so none is held out")
            self._state.hold_out(0.0)
            self.held_out = Window(1)
            self._fill(stop)
        if not (len(self.training) or stop.is_set()):
            each = f" for each of {self.share.ranks} ranks" * (self.share.ranks > 1)
            raise KifumillError(
                f"{self._run.path} has no positions to learn from{each}: "
                "add games with `kifumill generate` or `kifumill import`"
            )
        with closing(self._parts):
            yield

    def draw(self, rows: int, rng: np.random.Generator) -> Encoded:
        while self._sliding and self._owed > 0:
            if part := self._parts.next():
                self._owed -= self._add(*part)
            else:
                self._sliding = False
        self._owed += rows
        return super().draw(rows, rng)

    def _add(self, cursor: Cursor, training: Samples, held_out: Samples) -> int:
        self._state.archive = cursor
        self.training.add(training)
        self.held_out.add(held_out)
        return training.rows

    def _fill(self, stop: threading.Event) -> None:
        for batch in self._lap(self._state.archive):
            self._sliding = self.training.is_full
            if self._sliding or stop.is_set():
                return
            self._add(batch.cursor, *self._samples([batch]))

    def _laps(self) -> Iterator[_Part]:
        """They end only if one gives nothing, as when the shards have been deleted."""
        start, samples = self._state.archive, 1
        while samples:
            samples = 0
            for batch in self._lap(start):
                training, held_out = self._samples([batch])
                samples += training.rows
                yield batch.cursor, training, held_out

    def _lap(self, start: Cursor) -> Iterator[StoredGameBatch]:
        yield from read_game_batches(self._run, start)
        yield from takewhile(lambda batch: batch.cursor <= start, read_game_batches(self._run))
