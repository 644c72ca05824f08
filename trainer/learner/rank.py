"""One process's part in training: its share of the data, its back end, and its steps.

The leader decides everything. Before each thing that all ranks must do together, it sends them an
order, and the other ranks do nothing but carry out orders. So pacing, rollbacks and stops cannot
come apart between ranks. A learner on one device is a leader with no followers.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import msgspec
import numpy as np

from kifumill_core.config.learning import LearnerSettings
from trainer.backends.protocol import Backend, LossSums
from trainer.backends.team import Team
from trainer.learner.checkpoints import (
    Checkpoint,
    LearnerProgress,
    decode_checkpoint,
    encode_checkpoint,
)
from trainer.learner.feeds.feed import Feed
from trainer.learner.prefetch import Prefetcher

_MINIBATCHES_AHEAD = 4
_SWITCH_SECONDS = 0.0005
"""The thread that feeds a GPU gives up the GIL at every call, and must soon get it back."""


class Census(NamedTuple):
    """The state of all ranks together."""

    window: int
    new_samples: int
    """Since the last census."""
    is_ready: bool
    """Whether every rank has enough samples to start on."""


class _TakeCensus(msgspec.Struct, tag=True):
    pass


class _Train(msgspec.Struct, tag=True):
    rates: list[float]


class _Restore(msgspec.Struct, tag=True):
    checkpoint: bytes


_Order = _TakeCensus | _Train | _Restore | None
"""None ends the work."""


class Rank:
    """Use it within `working`. The leader calls the other methods, and the rest call `follow`."""

    def __init__(
        self,
        team: Team,
        backend: Backend,
        feed: Feed,
        settings: LearnerSettings,
        progress: LearnerProgress,
        stop: threading.Event,
    ) -> None:
        self.backend, self.feed = backend, feed
        self._team, self._stop = team, stop
        rng = np.random.default_rng([progress.network.seed, progress.step, team.rank])
        rows, ahead = settings.batch_size // team.size, _MINIBATCHES_AHEAD * backend.on_gpu
        self._minibatches = Prefetcher(lambda: feed.draw(rows, rng), ahead)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self.backend.on_gpu:
            sys.setswitchinterval(_SWITCH_SECONDS)
        with self.feed.reading(self._stop), closing(self._minibatches):
            yield

    def follow(self) -> None:
        """Carry out the leader's orders until it dismisses the team."""
        while order := msgspec.msgpack.decode(self._team.broadcast(b""), type=_Order):
            match order:
                case _TakeCensus():
                    self.take_census()
                case _Train(rates):
                    self.train(rates)
                case _Restore(checkpoint):
                    self.backend.restore(decode_checkpoint(checkpoint, "the leader").state())

    def take_census(self) -> Census:
        """A signal to stop that any rank has had reaches all of them here."""
        self._send(_TakeCensus())
        feed = self.feed
        own = feed.take_new_samples(), len(feed.training), feed.is_ready(), self._stop.is_set()
        new_samples, window, ready, stopping = self._team.add_up(np.array(own, np.float64))
        if stopping:
            self._stop.set()
        return Census(int(window), int(new_samples), bool(ready == self._team.size))

    def train(self, rates: list[float]) -> list[LossSums]:
        """Take a step at each learning rate. Gives each step's losses, over all ranks."""
        self._send(_Train(rates))
        steps = [self.backend.step(self._minibatches.next(), rate) for rate in rates]
        return list(self._team.add_up(np.array(self.backend.read_losses(steps))))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Make every rank go on from this checkpoint."""
        if self._team.size > 1:
            self._send(_Restore(encode_checkpoint(checkpoint)))
        self.backend.restore(checkpoint.state())

    def dismiss(self) -> None:
        self._send(None)

    def _send(self, order: _Order) -> None:
        if self._team.rank == 0:
            self._team.broadcast(msgspec.msgpack.encode(order))
