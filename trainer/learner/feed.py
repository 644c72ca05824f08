"""How stored games reach the replay window, and how much training they pay for."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import takewhile

import msgspec

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.records.game import Game
from kifumill_core.replay.samples import game_fraction, game_samples
from kifumill_core.replay.window import Window, window_size
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.reader import (
    Cursor,
    StoredGameBatch,
    cursor_before,
    read_game_batches,
    read_totals,
)
from kifumill_core.system.errors import KifumillError

_READING_SECONDS = 1.0
"""The longest that reading new games holds up training."""

log = logging.getLogger(__name__)


class FeedState(msgspec.Struct):
    """What a checkpoint keeps of the feed."""

    tokens: float = 0.0
    """Samples that may still be trained on."""
    credited: int = 0
    """The run's positions that have had their chance to add tokens."""
    archive: Cursor = Cursor()
    """Where `train` goes on, in a run that is larger than its window."""


class Feed(ABC):
    """A window to train on, and one of held-out games. A game's id decides which it enters."""

    def __init__(
        self, run: RunFolder, settings: LearnerSettings, state: FeedState, capacity: int
    ) -> None:
        self._run, self._settings, self._state = run, settings, state
        self._held_out_share = settings.held_out
        self.run_positions = 0
        self.training = Window(capacity)
        self.held_out = Window(self._held_out_size(capacity))

    @abstractmethod
    def load(self, stop: threading.Event) -> None:
        """Fill the windows at a start."""

    @abstractmethod
    def refresh(self) -> None:
        """Take in further games. Called between spells of training."""

    @abstractmethod
    def claim(self, samples: int) -> bool:
        """Whether a step on this many samples may be taken now. If so, it is counted."""

    def _held_out_size(self, window: int) -> int:
        return max(math.ceil(window * self._held_out_share), self._settings.validation_samples)

    def _add(self, batch: StoredGameBatch) -> int:
        """Returns how many samples it gave to train on."""
        training: list[Game] = []
        held_out: list[Game] = []
        for game in batch.games:
            is_held_out = game_fraction(game, "held out") < self._held_out_share
            (held_out if is_held_out else training).append(game)
        if held_out:
            self.held_out.add(game_samples(held_out, self._settings.value_horizon))
        if not training:
            return 0
        samples = game_samples(training, self._settings.value_horizon)
        self.training.add(samples)
        return samples.rows


class LiveFeed(Feed):
    """Follows a growing run. A token bucket ties training to the arrival of new positions."""

    def __init__(self, run: RunFolder, settings: LearnerSettings, state: FeedState) -> None:
        super().__init__(run, settings, state, settings.max_window)
        self._cursor = Cursor()
        self._last: StoredGameBatch | None = None

    def load(self, stop: threading.Event) -> None:
        self._skip_to_window()
        caught_up = False
        while not (caught_up or stop.is_set()) and len(self.training) < self.training.limit:
            caught_up = self._read()

    def refresh(self) -> None:
        self._keep_place()
        if not self._read():
            self._skip_to_window()  # games may come faster than one learner can read them

    def claim(self, samples: int) -> bool:
        enough = min(self._settings.start_positions, self._settings.min_window)
        if self._state.tokens < samples or not (
            len(self.training) >= enough or self.training.is_full
        ):
            return False
        self._state.tokens -= samples
        return True

    def _keep_place(self) -> None:
        """A run that is restored from a backup uses its places again, and may end before ours."""
        if self._last is None or self._last.is_still_stored():
            return
        if resume(self._run, self._last.cursor, self._last.seal).cursor != self._last.cursor:
            log.warning("the shards have been replaced: reading the newest games again")
            self._cursor, self._last = Cursor(), None
            self._skip_to_window()

    def _skip_to_window(self) -> None:
        total = read_totals(self._run).positions
        self._state.credited = min(self._state.credited, total)  # a repair may have set some aside
        self._resize(total)
        self._cursor = max(self._cursor, cursor_before(self._run, self.training.limit))

    def _resize(self, run_positions: int) -> None:
        self.run_positions = max(self.run_positions, run_positions)
        self.training.limit = window_size(self._settings, self.run_positions)
        self.held_out.limit = self._held_out_size(self.training.limit)

    def _read(self) -> bool:
        """False if time ran out before the end of the run."""
        deadline = time.monotonic() + _READING_SECONDS
        for batch in read_game_batches(self._run, self._cursor):
            self._cursor, total = batch.cursor, batch.totals.positions
            if self._last and total < self._last.totals.positions + batch.positions:
                self._state.credited = total - batch.positions  # a cut has set the totals back
            self._last, samples = batch, self._add(batch)
            if total > self._state.credited:
                self._credit(samples, total)
            if time.monotonic() > deadline:
                return False
        return True

    def _credit(self, new_samples: int, run_positions: int) -> None:
        """A learner that is behind is owed no more than its window is worth."""
        rate, state = self._settings.samples_per_position, self._state
        self._resize(run_positions)
        most = max(rate * self.training.limit, self._settings.batch_size)
        state.tokens, state.credited = min(state.tokens + rate * new_samples, most), run_positions


class ArchiveFeed(Feed):
    """All that a run holds, with no limit on samples.

    If it does not fit, the window slides round and round the run, a position for each sample.
    """

    def __init__(self, run: RunFolder, settings: LearnerSettings, state: FeedState) -> None:
        total = read_totals(run).positions
        # Twice the positions, so that a small run fits whole even with dense policy targets.
        super().__init__(run, settings, state, max(1, min(2 * total, settings.max_window)))
        self.run_positions = total
        self._sliding = False
        self._owed = 0

    def load(self, stop: threading.Event) -> None:
        log.info("loading %s", f"up to {self.training.capacity:,} positions")
        self._fill(stop)
        if not len(self.training) and len(self.held_out) and not stop.is_set():
            log.warning("every game fell to validation, so none is held out")
            self._held_out_share, self.held_out = 0.0, Window(1)
            self._fill(stop)
        if not (len(self.training) or stop.is_set()):
            raise KifumillError(
                f"{self._run.path} has no positions to learn from: "
                "add games with `kifumill generate` or `kifumill import`"
            )

    def refresh(self) -> None:
        while self._sliding and self._owed > 0:
            owed = self._owed
            for batch in self._one_lap():
                self._state.archive = batch.cursor
                self._owed -= self._add(batch)
                if self._owed <= 0:
                    break
            self._sliding = self._owed < owed  # the shards may have been deleted meanwhile

    def claim(self, samples: int) -> bool:
        self._owed += samples
        return True

    def _fill(self, stop: threading.Event) -> None:
        for batch in self._one_lap():
            self._sliding = self.training.is_full
            if self._sliding or stop.is_set():
                return
            self._state.archive = batch.cursor
            self._add(batch)

    def _one_lap(self) -> Iterator[StoredGameBatch]:
        start = self._state.archive
        yield from read_game_batches(self._run, start)
        yield from takewhile(lambda batch: batch.cursor <= start, read_game_batches(self._run))
