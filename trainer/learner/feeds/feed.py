"""What every source of minibatches has: a window to train on, and one that is held out."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.samples import Samples, as_samples, id_fractions, unroll_batches
from kifumill_core.replay.window import Window
from kifumill_core.store.reader import Cursor, StoredGameBatch


class FileSplit(NamedTuple):
    """What decides which of a teacher file's blocks are held out."""

    key: int
    share: float


class FeedState(msgspec.Struct):
    """What a checkpoint keeps of the feed."""

    tokens: float = 0.0
    """Samples that may still be trained on."""
    credited: int = 0
    """The run's positions that have had their chance to add tokens."""
    archive: Cursor = Cursor()
    """Where `train` goes on, in a run that is larger than its window."""
    blocks_read: int = 0
    """Where `train --data` goes on: the files' blocks that all its epochs have passed."""
    files: dict[str, FileSplit] = {}
    """Of each file that `train --data` has been given, by its fingerprint."""
    held_out: float | None = None
    """The share of the run's games that is held out now. None if that is not known."""
    archived: int = 0
    """The positions that the run held at the last `train` on its games."""
    smaller_shares: list[tuple[int, float]] = []
    """Totals of positions up to which the run was learned with a smaller share, and that share."""

    def hold_out(self, share: float) -> None:
        """Change the share of games. A larger one counts only for those that are still unread."""
        if self.held_out is not None and self.held_out < share:
            self.smaller_shares.append((max(self.credited, self.archived), self.held_out))
        self.held_out = share

    def held_out_of(self, batch: StoredGameBatch) -> float:
        """The share of this batch's games that has never been trained on."""
        earlier = (share for end, share in self.smaller_shares if batch.totals.positions <= end)
        return min([self.held_out or 0.0, *earlier])


class Share(NamedTuple):
    """One rank's part of the data: of the run's games in order, every `ranks`-th."""

    rank: int = 0
    ranks: int = 1

    def games(self, batch: StoredGameBatch) -> NDArray[np.bool_]:
        """Whether each of the batch's games is this rank's."""
        first = batch.totals.games - batch.game_count
        return np.arange(first, first + len(batch.columns.table)) % self.ranks == self.rank

    def of(self, samples: int) -> int:
        """This rank's part of so many samples, rounded up."""
        return math.ceil(samples / self.ranks)


class Feed(ABC):
    """One rank's source of minibatches. Use it within `reading`."""

    def __init__(
        self, settings: LearnerSettings, state: FeedState, share: Share, capacity: int
    ) -> None:
        """`capacity` is the most samples in the windows of all ranks together."""
        self._settings, self._state, self.share = settings, state, share
        self.training = Window(share.of(capacity))
        self.held_out = Window(self._held_out_size(self.training.capacity))
        self.run_positions = 0
        """As far as it has read."""

    @abstractmethod
    def reading(self, stop: threading.Event) -> AbstractContextManager[None]:
        """Fill the windows, and go on taking in samples until the context ends."""

    def take_new_samples(self) -> int:
        """How many samples have arrived since the last call. They allow further training."""
        return 0

    def is_ready(self) -> bool:
        """Whether there are enough samples to start on."""
        return len(self.training) > 0

    def draw(self, rows: int, rng: np.random.Generator) -> Encoded:
        """The next minibatch. One thread calls this."""
        return self.training.draw(rows, rng, self._settings.mirror)

    def _held_out_size(self, window: int) -> int:
        return max(math.ceil(window * self._settings.held_out), self._settings.validation_samples)

    def _samples(self, batches: Iterable[StoredGameBatch]) -> tuple[Samples, Samples]:
        """This rank's samples to train on, and its held-out ones. A game's id decides which."""
        listed, horizon = list(batches), self._settings.value_horizon
        own = np.concatenate([self.share.games(batch) for batch in listed])
        held_out = np.concatenate([self._held_out_games(batch) for batch in listed])
        columns = [batch.columns for batch in listed]
        return (
            as_samples(unroll_batches(columns, own & ~held_out, horizon)),
            as_samples(unroll_batches(columns, own & held_out, horizon)),
        )

    def _held_out_games(self, batch: StoredGameBatch) -> NDArray[np.bool_]:
        return id_fractions(batch.columns.ids(), "held out") < self._state.held_out_of(batch)
