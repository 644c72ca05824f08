"""The leader's loop: spells of training, checkpoints, going back, and models to publish.

One thread runs it. Others read games, draw minibatches, save, play matches and rewrite the report.
"""

import logging
import time
from contextlib import suppress

import msgspec
import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.run.decisions import add_decision
from kifumill_core.run.learner_history import PublishedModel, read_learner_history
from kifumill_core.run.models import Course
from kifumill_core.run.rollbacks import Rollbacks, keep_checkpoints
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from trainer.backends.protocol import LossSums, no_losses
from trainer.learner.adoption import rolled_back
from trainer.learner.beginning import Beginning, baseline_weights, following, grown_checkpoint
from trainer.learner.checkpoints import Checkpoint
from trainer.learner.epochs import schedule_for
from trainer.learner.pacing import Allowance, rate_at, spell_steps
from trainer.learner.process import LearnerProcess
from trainer.learner.publisher import publishing_gap
from trainer.learner.rank import Rank
from trainer.learner.saver import Saver
from trainer.learner.steering import decision_due, steers
from trainer.learner.validation import DivergenceError, Validator, mean_losses

_IDLE_SECONDS = 0.1
_FIRST_STEPS = 10
"""The first training loss is the mean of these."""
_LOSS_MEMORY = 0.98
_RATE_CUT, _RATE_RECOVERY = 0.25, 1.1
_LEAST_RATE_SCALE = 0.001
"""A job of epochs takes its diverged steps again, until its rate has been cut below this."""

log = logging.getLogger(__name__)


class Learner:
    """Decides what every rank does next, and when to save, publish and go back."""

    def __init__(
        self, process: LearnerProcess, rank: Rank, beginning: Beginning, saver: Saver
    ) -> None:
        run, config = process.run, process.config
        self._run, self._config, self._rollbacks = run, config, Rollbacks(run)
        self._settings, self._network = config.learner, config.network
        self._rank, self._beginning, self._saver = rank, beginning, saver
        self._process, self._report, self._stop = process, process.report, process.stop
        self._progress = msgspec.structs.replace(beginning.progress)
        self._good = Checkpoint(beginning.progress, {}, {}, {})
        """What a divergence goes back to. It has no weights until there are samples to train on."""
        self._validator = Validator(config.learner, rank.backend, rank.feed, self._progress.step)
        self._saved_step = self._progress.step
        """The step of the last checkpoint that went to the saver."""
        self._steps_asked: int | None = None
        """How many of those that `learn` was given are still to be taken."""
        self._schedule = schedule_for(process, rank.feed, self._progress)
        self._next_checkpoint = time.monotonic() + config.learner.checkpoint_seconds
        self._recent_losses: LossSums = no_losses()
        self._allowance = Allowance(config.learner)
        self._is_steering_due = True
        """The gains are looked at before the first step, and after each model."""
        self._show_progress()

    def learn(self, steps: int | None) -> None:
        """Take so many steps, or with None as many as new games allow, until the stop.

        A job of epochs takes no step past their end.
        """
        self._steps_asked = steps
        if steps is None:  # learning from games as they arrive has no end to anneal to
            self._schedule = None
        if self._steps_left == 0 and not self._is_published():
            self._next_steps()  # which sets up the network, so that its model can be offered
        self._learn_to_the_end()
        while not self._is_over():  # the last steps have diverged
            self._learn_to_the_end()

    @property
    def _steps_left(self) -> int | None:
        if self._schedule is None or self._steps_asked is None:
            return self._steps_asked
        to_the_end = self._schedule.steps_left(self._progress.samples, self._settings.batch_size)
        return min(self._steps_asked, to_the_end)

    @property
    def _must_steer(self) -> bool:
        return self._is_steering_due and self._steps_asked is None and steers(self._config)

    def _is_over(self) -> bool:
        return self._stop.is_set() or self._steps_left == 0

    def _is_published(self) -> bool:
        return any(entry.step == self._progress.step for entry in read_learner_history(self._run))

    def _learn_to_the_end(self) -> None:
        while not self._is_over():
            try:
                self._take_turn()
            except DivergenceError as error:
                self._recover(error)
            self._show_progress()
        try:
            if self._good.weights and self._progress.step > self._progress.offered_step:
                self._checkpoint(with_model=True)
            self._collect(wait=True)
        except DivergenceError as error:
            self._recover(error)
        self._show_progress()

    def _take_turn(self) -> None:
        steps = self._next_steps()
        if steps > 0:
            if self._rank.backend.on_gpu and steps == self._steps_to_model():
                self._validator.prepare()
            self._train(steps)
        self._collect(wait=False)
        if not self._good.weights or self._stop.is_set():
            self._wait()
        elif self._steps_to_model() <= 0:
            self._checkpoint(with_model=True)
            self._is_steering_due = True
        elif larger := self._network.larger_at(self._progress.step, self._progress.network):
            self._grow_on_schedule(larger)
        elif self._must_steer:
            self._steer()
        elif time.monotonic() > self._next_checkpoint and self._has_unsaved_steps():
            self._checkpoint()
        elif steps <= 0:
            self._wait()

    def _next_steps(self) -> int:
        """How many to take now. The first time that every rank is ready, it sets up the network."""
        census, progress, settings = self._rank.take_census(), self._progress, self._settings
        self._report.window = census.window
        positions = self._rank.feed.run_positions
        speed = self._report.samples_per_second
        allowed = self._allowance.steps(progress.feed, census.new_samples, positions, speed)
        if not census.is_ready or self._stop.is_set():
            return 0
        if not self._good.weights:
            self._go_to(self._beginning.checkpoint(self._rank.feed.training))
        if (restored := self._rollbacks.pending(self._progress.rollbacks)) is not None:
            self._roll_back(restored)
            progress = self._progress
        if self._network.larger_at(progress.step, progress.network) or self._must_steer:
            return 0
        limits = [spell_steps(settings, self._report.samples_per_second), self._steps_to_model()]
        limits += [
            step - progress.step for step, *_ in self._network.growth if step > progress.step
        ]
        return min(*limits, allowed if self._steps_left is None else self._steps_left)

    def _wait(self) -> None:
        self._report.state = "waiting"
        self._stop.wait(_IDLE_SECONDS)

    def _has_unsaved_steps(self) -> bool:
        return self._progress.step > self._saved_step

    def _steps_to_model(self) -> int:
        step, offered = self._progress.step, self._progress.offered_step
        gap = publishing_gap(self._settings, offered)
        return 0 if self._steps_left == 0 else offered + gap - step

    def _train(self, steps: int) -> None:
        progress, settings, report = self._progress, self._settings, self._report
        numbers = range(progress.step, progress.step + steps)
        rates = [rate_at(settings, progress, number, self._schedule) for number in numbers]
        report.state, started = "training", time.monotonic()
        losses = self._rank.train(rates)
        samples = steps * settings.batch_size
        report.samples_per_second = samples / (time.monotonic() - started)
        report.learning_rate = rates[-1]
        progress.step, progress.samples = numbers.stop, progress.samples + samples
        if self._steps_asked is None:
            progress.feed.tokens -= samples
        else:
            self._steps_asked -= steps
        if not np.isfinite(losses).all():
            raise DivergenceError("its loss is not finite")
        for number, sums in zip(numbers, losses, strict=True):
            self._recent_losses = _LOSS_MEMORY * self._recent_losses + sums
            if number < _FIRST_STEPS:
                progress.first_training = mean_losses(self._recent_losses)
        progress.training = mean_losses(self._recent_losses)
        if schedule := self._schedule:
            epochs = int(min(schedule.epochs, schedule.epochs_done(progress.samples)))
            if epochs > schedule.epochs_done(progress.samples - samples):
                log.info("step %d: epoch %d of %g is done", progress.step, epochs, schedule.epochs)

    def _checkpoint(self, with_model: bool = False) -> None:
        """Hand the weights to the saver, if they are healthy."""
        self._collect(wait=True)
        state, progress = self._rank.backend.state(), self._progress
        self._validator.check_health(state, self._good)
        if with_model:
            self._report.state = "publishing"
            self._validator.validate(state.averages, progress, in_haste=self._stop.is_set())
        progress.rate_scale = min(1.0, progress.rate_scale * _RATE_RECOVERY)
        self._report.message = ""
        self._show_progress()
        checkpoint = Checkpoint(msgspec.structs.replace(progress), *state[1:], self._good.baseline)
        if with_model:
            progress.offered_step = progress.step
        self._save(checkpoint, self._entry() if with_model else None)

    def _save(self, checkpoint: Checkpoint, entry: PublishedModel | None) -> None:
        self._saver.start(checkpoint, entry, last=self._steps_left == 0)
        self._saved_step = checkpoint.progress.step
        self._next_checkpoint = time.monotonic() + self._settings.checkpoint_seconds
        self._collect(wait=False)

    def _collect(self, wait: bool) -> None:
        """Once the saver has stored a checkpoint, that is what a divergence goes back to."""
        self._good = self._saver.collect(wait) or self._good

    def _entry(self) -> PublishedModel:
        progress = self._progress
        return PublishedModel(
            time=0,
            generation=0,
            step=progress.step,
            samples=progress.samples,
            positions=self._rank.feed.run_positions,
            learning_rate=self._report.learning_rate,
            training=progress.training,
            held_out=progress.held_out,
            first_held_out=progress.first_held_out,
            held_out_positions=progress.held_out_positions,
            test=progress.test,
        )

    def _grow_on_schedule(self, larger: NetworkSettings) -> None:
        self._checkpoint()
        self._collect(wait=True)
        since, steps_back = read_totals(self._run).positions, self._progress.course.steps_back
        course = Course(since=since, steps_back=steps_back)
        self._take_up(grown_checkpoint(self._good, larger, course))

    def _steer(self) -> None:
        """Save all that has been learned, then store the decision that is due, then follow it."""
        self._is_steering_due = False
        if due := decision_due(self._run, self._config, self._progress, bool(self._good.graph)):
            decision, is_new = due
            self._checkpoint()
            self._collect(wait=True)
            if is_new:
                self._process.with_space(add_decision, self._run, decision)
            log.info("step %d: %s", self._progress.step, decision)
            self._take_up(following(decision, self._good, self._config))

    def _roll_back(self, restored: int) -> None:
        """Follow `kifumill rollback`, once all that has been learned is saved for good."""
        if self._has_unsaved_steps():
            self._checkpoint()
        self._collect(wait=True)
        self._process.with_space(keep_checkpoints, self._run, restored)
        followed = sorted({*self._progress.rollbacks, *self._rollbacks.lineages()})
        progress = msgspec.structs.replace(self._progress, rollbacks=followed)
        present, window = self._good._replace(progress=progress), self._rank.feed.training
        self._take_up(rolled_back(self._run, restored, present, self._config, window))

    def _take_up(self, checkpoint: Checkpoint) -> None:
        """Go on with another network, and save it at once. Its speed is not known yet."""
        self._progress = msgspec.structs.replace(checkpoint.progress)
        self._go_to(checkpoint)
        self._save(checkpoint, None)
        self._report.samples_per_second = 0

    def _recover(self, error: DivergenceError) -> None:
        cause = f"the learner diverged by step {self._progress.step} ({error})"
        with suppress(DivergenceError):
            self._collect(wait=True)
        self._progress = msgspec.structs.replace(
            self._good.progress,
            rate_scale=self._progress.rate_scale * _RATE_CUT,
            divergences=self._progress.divergences + 1,
            offered_step=min(self._progress.offered_step, self._good.progress.step),
        )
        self._go_to(self._good)
        is_hopeless = self._schedule and self._progress.rate_scale < _LEAST_RATE_SCALE
        if self._steps_left == 0 or is_hopeless:
            raise KifumillError(f"{cause}, and that was not published: lower learner.learning_rate")
        self._report.message = (
            f"{cause}: back to step {self._progress.step}, "
            f"at {self._progress.rate_scale:.3g} of the learning rate"
        )
        log.warning("%s", self._report.message)

    def _go_to(self, checkpoint: Checkpoint) -> None:
        self._good, self._saved_step = checkpoint, checkpoint.progress.step
        self._rank.restore(checkpoint)
        self._validator.baseline = baseline_weights(checkpoint)
        self._recent_losses.fill(0)
        self._show_progress()

    def _show_progress(self) -> None:
        report, progress = self._report, self._progress
        report.step, report.samples = progress.step, progress.samples
        report.backlog, report.divergences = int(progress.feed.tokens), progress.divergences
        if self._steps_asked is None:
            report.samples_per_position = self._allowance.samples_per_position
            report.wanted_per_position = self._settings.samples_per_position
        report.first_training, report.training = progress.first_training, progress.training
        report.first_held_out, report.held_out = progress.first_held_out, progress.held_out
        report.baseline = progress.baseline or "untrained"
        report.held_out_positions, report.test = progress.held_out_positions, progress.test
