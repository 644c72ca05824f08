"""The learner: trains on the replay window, saves checkpoints and publishes models.

One thread does the work. Another rewrites the status report, and on a GPU a third draws the next
minibatch during a step, when nothing changes the window.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.model.encoded import Encoded
from kifumill_core.model.initial import random_weights
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, append_learner_history
from kifumill_core.run.learner_report import LearnerReport
from kifumill_core.run.lock_check import check_locks
from kifumill_core.run.memory import require_memory, window_need
from kifumill_core.run.models import ensure_first_model
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.pauses import StoppedWhileFullError
from trainer.backends.protocol import Backend, LossSums, State, no_losses
from trainer.backends.registry import open_backend
from trainer.backends.schedule import learning_rate
from trainer.learner.checkpoints import (
    Checkpoint,
    Progress,
    check_network,
    load_checkpoint,
    save_checkpoint,
)
from trainer.learner.feed import ArchiveFeed, LiveFeed
from trainer.learner.prefetch import Prefetcher
from trainer.learner.process import sole_learner, with_space
from trainer.learner.publisher import Challenge, Publisher, publishing_gap
from trainer.learner.validation import HEALTH_SAMPLES, DivergenceError, healthy_model, mean_losses

Result = TypeVar("Result")

_SPELL_SECONDS = 1.0
"""Training between two looks for new games."""
_IDLE_SECONDS = 0.25
_FIRST_STEPS = 10
"""The first training loss is the mean of these."""
_LOSS_MEMORY = 0.98
_RATE_CUT, _RATE_RECOVERY = 0.25, 1.1

log = logging.getLogger(__name__)


def run_learner(
    run: RunFolder,
    config: Config,
    gpu: int,
    stop: threading.Event,
    steps: int | None = None,
    challenge: Challenge | None = None,
) -> None:
    """Learn from games as they arrive until `stop`, or take `steps` on all that the run holds."""
    backend = open_backend(config.learner, gpu)
    report = LearnerReport(device=backend.description)
    if steps is not None:
        check_locks(run)
    try:
        with sole_learner(run, report, stop):
            with_space(lambda: ensure_first_model(run, config), report, stop)
            learner = Learner(run, config, backend, report, stop, steps, challenge)
            if steps is not None:  # a live learner's settings are recorded by its launcher
                remember_settings(run, config, "train", read_totals(run).games)
            learner.learn()
    except StoppedWhileFullError:
        log.warning("stopped with the disk still full: the next start takes the last checkpoint")


class Learner:
    def __init__(
        self,
        run: RunFolder,
        config: Config,
        backend: Backend,
        report: LearnerReport,
        stop: threading.Event,
        steps: int | None,
        challenge: Challenge | None,
    ) -> None:
        self._run, self._settings, self._backend = run, config.learner, backend
        self._report, self._stop, self._steps_left = report, stop, steps
        self._good = _resume(run, config.network)
        """The last checkpoint: what a divergence goes back to."""
        self._progress = progress = msgspec.structs.replace(self._good.progress)
        self._untrained = random_weights(progress.network, progress.network.seed)
        self._rng = np.random.default_rng([progress.network.seed, progress.step])
        feed_kind = LiveFeed if steps is None else ArchiveFeed
        self._check_memory(live=steps is None)
        self._feed = feed_kind(run, config.learner, progress.feed)
        self._publisher = Publisher(run, config.learner, progress.lineage, challenge, stop)
        self._next_checkpoint = time.monotonic() + config.learner.checkpoint_seconds
        self._recent_losses: LossSums = no_losses()
        self._unread_losses: list[object] = []
        self._go_back()

    def _check_memory(self, live: bool) -> None:
        """`train` takes no more room than its run calls for."""
        positions = self._settings.max_window
        if not live:
            positions = min(positions, 2 * read_totals(self._run).positions)
        require_memory([window_need(self._settings, positions)])

    def learn(self) -> None:
        log.info("learning with %s, from step %d", self._report.device, self._progress.step)
        self._feed.load(self._stop)
        with Prefetcher(self._draw, ahead=self._backend.on_gpu) as minibatches:
            while not self._stop.is_set() and self._steps_left != 0:
                try:
                    self._take_turn(minibatches)
                except DivergenceError as error:
                    self._recover(error)
                self._show_progress()
        if self._has_unsaved_steps():
            try:
                self._checkpoint()
            except DivergenceError as error:
                self._recover(error)
            self._show_progress()

    def _draw(self) -> Encoded:
        return self._feed.training.draw(self._settings.batch_size, self._rng, self._settings.mirror)

    def _take_turn(self, minibatches: Prefetcher) -> None:
        self._feed.refresh()
        trained = self._train(minibatches)
        if self._model_is_due():
            self._offer_model()
        elif time.monotonic() > self._next_checkpoint and self._has_unsaved_steps():
            self._checkpoint()
        elif not trained:
            self._report.state = "waiting"
            self._stop.wait(_IDLE_SECONDS)

    def _has_unsaved_steps(self) -> bool:
        return self._progress.step > self._good.progress.step

    def _model_is_due(self) -> bool:
        step, offered = self._progress.step, self._progress.offered_step
        return self._steps_left == 0 or step >= offered + publishing_gap(self._settings, offered)

    def _train(self, minibatches: Prefetcher) -> bool:
        """One spell of steps. False if none was allowed."""
        progress, rows = self._progress, self._settings.batch_size
        started, first_sample = time.monotonic(), progress.samples
        while not (self._stop.is_set() or self._model_is_due()) and self._feed.claim(rows):
            self._report.state = "training"
            rate = progress.rate_scale * learning_rate(self._settings, progress.step)
            with minibatches.next() as minibatch:
                self._unread_losses.append(self._backend.step(minibatch, rate))
            progress.step += 1
            progress.samples += rows
            if self._steps_left is not None:
                self._steps_left -= 1
            self._report.learning_rate = rate
            if not self._backend.on_gpu:  # a GPU would stand idle, so there it is once a spell
                self._read_losses()
            if time.monotonic() - started > _SPELL_SECONDS:
                break
        self._read_losses()
        if samples := progress.samples - first_sample:
            self._report.samples_per_second = samples / (time.monotonic() - started)
        return samples > 0

    def _read_losses(self) -> None:
        progress, steps, self._unread_losses = self._progress, self._unread_losses, []
        if not steps:
            return
        first_step = progress.step - len(steps) + 1
        for step, losses in enumerate(self._backend.read_losses(steps), first_step):
            if not np.isfinite(losses).all():
                raise DivergenceError("its loss is not finite")
            self._recent_losses = _LOSS_MEMORY * self._recent_losses + losses
            progress.training = mean_losses(self._recent_losses)
            if step <= _FIRST_STEPS:
                progress.first_training = progress.training

    def _checkpoint(self) -> bytes:
        """Save the weights if they are healthy, and return them as a model."""
        settings, state = self._settings, self._backend.state()
        minibatches = self._feed.training.without_mirroring(
            HEALTH_SAMPLES, settings.batch_size, self._rng
        )
        earlier = [self._good.averages, self._untrained]
        model = healthy_model(state, earlier, minibatches, settings, self._backend)
        self._progress.rate_scale = min(1.0, self._progress.rate_scale * _RATE_RECOVERY)
        self._report.message = ""
        progress = msgspec.structs.replace(self._progress)
        self._good = good = Checkpoint(progress, state.weights, state.moments, state.averages)
        self._with_space(lambda: save_checkpoint(self._run, good, settings.keep_checkpoints))
        self._next_checkpoint = time.monotonic() + settings.checkpoint_seconds
        return model

    def _offer_model(self) -> None:
        """The checkpoint comes first: after a kill in between, the restart offers the model."""
        self._validate()
        model = self._checkpoint()
        self._show_progress()
        self._report.state = "publishing"
        last = self._steps_left == 0
        generation = self._with_space(lambda: self._publisher.offer(model, last=last))
        progress = self._progress
        progress.offered_step = progress.step
        if generation is not None:
            self._with_space(lambda: append_learner_history(self._run, self._entry(generation)))
        log.info(
            "step %d, %s: training loss %s; held-out loss %s",
            progress.step,
            "not published" if generation is None else f"model {generation}",
            progress.training,
            progress.held_out or "not known yet",
        )

    def _entry(self, generation: int) -> PublishedModel:
        progress = self._progress
        return PublishedModel(
            time=time.time(),
            generation=generation,
            step=progress.step,
            samples=progress.samples,
            positions=self._feed.run_positions,
            learning_rate=self._report.learning_rate,
            training=progress.training,
            held_out=progress.held_out,
            first_held_out=progress.first_held_out,
        )

    def _validate(self) -> None:
        settings, window = self._settings, self._feed.held_out
        if minibatches := window.without_mirroring(
            settings.validation_samples, settings.batch_size, self._rng
        ):
            self._progress.first_held_out, self._progress.held_out = (
                mean_losses(self._backend.measure(weights, minibatches))
                for weights in (self._untrained, self._backend.state().averages)
            )

    def _recover(self, error: DivergenceError) -> None:
        cause = f"the learner diverged by step {self._progress.step} ({error})"
        self._progress = msgspec.structs.replace(
            self._good.progress,
            rate_scale=self._progress.rate_scale * _RATE_CUT,
            divergences=self._progress.divergences + 1,
            offered_step=self._progress.offered_step,
        )
        self._go_back()
        if self._steps_left == 0:
            raise KifumillError(f"{cause}, and that was not published: lower learner.learning_rate")
        self._report.message = (
            f"{cause}: back to step {self._progress.step}, "
            f"at {self._progress.rate_scale:.3g} of the learning rate"
        )
        log.warning("%s", self._report.message)

    def _go_back(self) -> None:
        progress, weights, moments, averages = self._good
        self._backend.restore(State(progress.step, weights, moments, averages))
        self._recent_losses.fill(0)
        self._show_progress()

    def _show_progress(self) -> None:
        report, progress = self._report, self._progress
        report.step, report.samples = progress.step, progress.samples
        report.window, report.backlog = len(self._feed.training), int(progress.feed.tokens)
        report.divergences = progress.divergences
        report.first_training, report.training = progress.first_training, progress.training
        report.first_held_out, report.held_out = progress.first_held_out, progress.held_out

    def _with_space(self, write: Callable[[], Result]) -> Result:
        return with_space(write, self._report, self._stop)


def _resume(run: RunFolder, network: NetworkSettings) -> Checkpoint:
    checkpoint = load_checkpoint(run)
    if checkpoint is None:
        weights = random_weights(network, network.seed)
        progress = Progress(lineage=secrets.token_hex(8), network=network)
        return Checkpoint(progress, weights, {}, weights)
    check_network(run, checkpoint, network)
    return checkpoint
