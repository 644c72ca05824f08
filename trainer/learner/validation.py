"""Judging weights before they are saved or published."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.description import HEADS
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.weights import Weights
from kifumill_core.replay.accuracy import Tally, played_minibatches
from kifumill_core.run.reports.learner import Losses
from trainer.backends.protocol import Backend, LossSums, State
from trainer.learner.checkpoints import Checkpoint, LearnerProgress
from trainer.learner.feeds.feed import Feed

_HEALTH_SAMPLES = 256
_WORSE_RATIO, _WORSE_MARGIN = 1.2, 0.3


class DivergenceError(Exception):
    """The weights are unfit to keep. The message says why."""


def mean_losses(sums: LossSums) -> Losses:
    """Each head's loss for one target. With none, the policy and value get 0, and others go."""
    means = dict(zip((head.name for head in HEADS), _means(sums).tolist(), strict=True))
    policy, value = means.pop("policy"), means.pop("value")
    counted = {head.name for head, count in zip(HEADS, sums[:, 1], strict=True) if count}
    return Losses(policy, value, {name: loss for name, loss in means.items() if name in counted})


def _means(sums: LossSums) -> np.ndarray:
    return sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1)


class Validator:
    """Measures weights on the leader's own samples, and on `learner.test_file`."""

    def __init__(self, settings: LearnerSettings, backend: Backend, feed: Feed, seed: int) -> None:
        self._settings, self._backend, self._feed = settings, backend, feed
        self._rng, self._rows = np.random.default_rng(seed), feed.share.of(settings.batch_size)
        self.baseline: Weights = {}
        """What a model is compared with."""
        self._held_out: Future[list[Encoded]] | None = None
        path, most = Path(settings.test_file), settings.test_samples
        self._test = list(played_minibatches(path, self._rows, most)) if settings.test_file else []

    def check_health(self, state: State, earlier: Checkpoint) -> None:
        """Raise DivergenceError unless the state is finite, and not much worse than before.

        It measures on training positions: on held-out ones, overfitting would look like divergence.
        """
        minibatches = self._feed.training.without_mirroring(_HEALTH_SAMPLES, self._rows, self._rng)

        def loss(weights: Weights) -> float:
            shares = [head.weight(self._settings) for head in HEADS]
            return float(_means(self._backend.measure(weights, minibatches)) @ shares)

        for array in (*state.weights.values(), *state.averages.values()):
            if not np.isfinite(array).all():  # a ReLU can hide that from the loss
                raise DivergenceError("its weights are not finite")
        now = np.maximum(loss(state.weights), loss(state.averages))
        before = loss(earlier.averages)
        if not (earlier.baseline or earlier.progress.started_from):  # a model may know other moves
            before = min(before, loss(self.baseline))
        if not now <= _WORSE_RATIO * before + _WORSE_MARGIN:
            raise DivergenceError(f"its loss rose from {before:.3g} to {now:.3g}")

    def prepare(self) -> None:
        """Have a thread draw the held-out samples for the next `validate`, if it has not yet."""
        if self._held_out is None:
            draw, (rng,) = self._feed.held_out.without_mirroring, self._rng.spawn(1)
            thread = ThreadPoolExecutor(1, "held out")
            self._held_out = thread.submit(draw, self._settings.validation_samples, self._rows, rng)
            thread.shutdown(wait=False)

    def validate(self, weights: Weights, progress: LearnerProgress, in_haste: bool = False) -> None:
        """Put the held-out losses of these weights, and their test accuracy, in `progress`.

        `in_haste` leaves out the test file, which can take longer than a stop may.
        """
        self.prepare()
        assert self._held_out
        minibatches, self._held_out = self._held_out.result(), None
        if minibatches:
            progress.held_out_positions = sum(minibatch.rows for minibatch in minibatches)
            progress.first_held_out, progress.held_out = (
                mean_losses(self._backend.measure(each, minibatches))
                for each in (self.baseline, weights)
            )
        tally, test = Tally(), [] if in_haste else self._test
        for minibatch, answers in zip(test, self._backend.answer(weights, test), strict=True):
            tally.add(minibatch, *answers)
        progress.test = tally.accuracy() if test else None
