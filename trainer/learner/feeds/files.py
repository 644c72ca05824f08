"""Teacher files of any size, for `kifumill train --data`.

An epoch visits every block of every file once, in strides of about 0.618 of their number. So the
blocks of any stretch of it are evenly spread over all the files, and the order takes no memory. A
thread reads the next stretch and shuffles its samples while this one is trained on.
"""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.samples import Samples, concatenate, encode, game_samples, take
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.run.training_files import FITTED_SCALE
from kifumill_core.system.errors import KifumillError
from trainer.learner.feeds.feed import Feed, FeedState, Share
from trainer.learner.feeds.scales import open_at_fitted_scales
from trainer.learner.feeds.split import Split
from trainer.learner.prefetch import Prefetcher

_STRETCH_BLOCKS = 2048
"""For each rank: 131,072 records of hcpe or PSV."""
_RECENT_SAMPLES = 8192
"""Kept in the window, on which a checkpoint's health is judged."""
_SURVEYED_BLOCKS = 1 << 22
"""The most for which it is looked up at the start whether they are held out."""
_COUNTED_BLOCKS = 8192
"""The most that are read to find the size of an epoch."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

log = logging.getLogger(__name__)


class TeacherData(NamedTuple):
    """Files to learn from, and the scale that turns their scores into chances."""

    paths: list[Path]
    scale: float | None = None
    """None gives each file its own, and `FITTED_SCALE` the one that fits its results."""


class FileFeed(Feed):
    """Minibatches straight from teacher files, in an order that `seed` decides."""

    def __init__(
        self,
        data: TeacherData,
        settings: LearnerSettings,
        state: FeedState,
        share: Share,
        seed: int,
        earlier_positions: int = 0,
    ) -> None:
        self._seed = seed
        super().__init__(settings, state, share, _RECENT_SAMPLES * share.ranks)
        if data.scale == FITTED_SCALE:
            self._files = open_at_fitted_scales(data.paths, announce=share.rank == 0)
        else:
            self._files = open_teacher_files(data.paths, data.scale)
        known_files = len(state.files)
        self._split = Split(self._files, settings.held_out, state, earlier_positions)
        self._firsts = np.cumsum([0, *(file.blocks for file in self._files)])
        self._blocks = blocks = int(self._firsts[-1])
        if 0 < known_files < len(state.files):  # a new file is learned whole in the next epoch
            state.blocks_read += -state.blocks_read % blocks
        self._stride = next(
            n for n in count(int(blocks * _GOLDEN_RATIO)) if math.gcd(n, blocks) == 1
        )
        self.run_positions = sum(file.plies for file in self._files)
        stretches = self._stretches()
        self._coming = Prefetcher(lambda: next(stretches), ahead=1)
        self._pool, self._dealt = game_samples([]), 0

    @contextmanager
    def reading(self, stop: threading.Event) -> Iterator[None]:
        log.info("learning from about %s positions in files", f"{self.run_positions:,}")
        self._fill_held_out()
        try:
            with closing(self._coming):
                self._refill()
                yield
        finally:
            for file in self._files:
                file.report_faults()

    def draw(self, rows: int, rng: np.random.Generator) -> Encoded:
        while self._pool.rows - self._dealt < rows:
            self._refill()
        self._dealt += rows
        mirrored = rng.random(rows) < 0.5 * self._settings.mirror
        return encode(take(self._pool, np.arange(self._dealt - rows, self._dealt)), mirrored)

    def epoch_samples(self) -> int:
        """How many an epoch trains on. In large files, it is estimated from an even spread."""
        surveyed = self._in_strides(0, min(self._blocks, _SURVEYED_BLOCKS))
        is_held_out = self._split.is_held_out(surveyed)
        trained = surveyed if is_held_out.all() else surveyed[~is_held_out]
        counted = trained[:_COUNTED_BLOCKS]
        parts = np.array_split(counted, math.ceil(len(counted) / _STRETCH_BLOCKS))
        per_block = sum(self._read(part).rows for part in parts) / len(counted)
        return round(per_block * self._blocks * len(trained) / len(surveyed))

    def _refill(self) -> None:
        self._state.blocks_read, samples = self._coming.next()
        self.training.add(samples)
        rest = take(self._pool, np.arange(self._dealt, self._pool.rows))
        self._pool, self._dealt = concatenate([rest, samples]), 0

    def _stretches(self) -> Iterator[tuple[int, Samples]]:
        """Shuffled samples, each lot with the number of blocks that the epochs have then passed."""
        done, barren = self._state.blocks_read, 0
        while barren < 2 * self._blocks:
            epoch, start = divmod(done, self._blocks)
            end = min(start + _STRETCH_BLOCKS * self.share.ranks, self._blocks)
            shift = np.random.default_rng([self._seed, epoch]).integers(self._blocks)
            blocks = (self._in_strides(start, end) + shift) % self._blocks
            blocks = blocks[~self._split.is_held_out(blocks)]
            if len(blocks) >= self.share.ranks:  # or each rank takes the few that there are
                blocks = blocks[self.share.rank :: self.share.ranks]
            samples, done = self._read(blocks), done + end - start
            order = np.random.default_rng([self._seed, done, self.share.rank]).permutation(
                samples.rows
            )
            barren = 0 if samples.rows else barren + end - start
            if samples.rows:
                yield done, take(samples, order)
        raise KifumillError("the files have no positions to learn from: give others")

    def _fill_held_out(self) -> None:
        blocks = self._in_strides(0, min(self._blocks, _SURVEYED_BLOCKS))
        if self._split.is_held_out(blocks).all():
            log.warning("all of the data fell to validation, so none is held out")
            self._split.hold_out_at_most(0.0)
        blocks, wanted = blocks[self._split.is_held_out(blocks)], self._settings.validation_samples
        if self.share.rank == 0:  # a few samples from each of many blocks make a steadier measure
            samples = self._read(blocks[: min(wanted, _STRETCH_BLOCKS + wanted // 32)])
            self.held_out.add(take(samples, np.random.default_rng(0).permutation(samples.rows)))

    def _in_strides(self, start: int, end: int) -> NDArray[np.int64]:
        first = start * self._stride % self._blocks  # in Python's integers, which cannot overflow
        return (first + np.arange(end - start) * self._stride) % self._blocks

    def _read(self, blocks: NDArray[np.int64]) -> Samples:
        by_file = np.split(ordered := np.sort(blocks), np.searchsorted(ordered, self._firsts[1:-1]))
        parts = [
            file.read(own - first, self._settings.value_horizon)
            for file, first, own in zip(self._files, self._firsts[:-1], by_file, strict=True)
            if len(own)
        ]
        return concatenate([game_samples([]), *parts])
