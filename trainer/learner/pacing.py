"""How many steps to take next, and at what rate. There are no clocks here."""

import math

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.replay.window import window_size
from kifumill_core.run.training_files import Schedule
from trainer.backends.schedule import annealed_share, learning_rate
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.feeds.feed import FeedState

SPELL_SECONDS = 1.0
"""Training between two looks at the losses, the new games and the signal to stop."""
BACKLOG_SECONDS = 20.0


class Allowance:
    """Turns new samples into training, at `learner.samples_per_position` or as fast as it can go.

    Samples that arrive while there is `BACKLOG_SECONDS` of training to do allow no more. So a slow
    learner sees each position less often, and nothing piles up.
    """

    def __init__(self, settings: LearnerSettings) -> None:
        self._settings = settings
        self.samples_per_position = settings.samples_per_position
        """What new positions have really allowed, over about the last window of them."""

    def steps(
        self, state: FeedState, new_samples: int, run_positions: int, samples_per_second: float
    ) -> int:
        """Add tokens for new samples, and give the steps that they allow. 0 is an unknown speed."""
        settings, before = self._settings, state.tokens
        rate, batch = settings.samples_per_position, settings.batch_size
        if new_samples:
            window = max(1, window_size(settings, run_positions))
            if not samples_per_second or before < max(BACKLOG_SECONDS * samples_per_second, batch):
                state.tokens = min(before + rate * new_samples, max(rate * window, batch))
            allowed = max(0, state.tokens - before) / min(new_samples, window)
            weight = 1 - math.exp(-new_samples / window)
            self.samples_per_position += weight * (min(allowed, rate) - self.samples_per_position)
        return int(state.tokens // batch)


def rate_at(
    settings: LearnerSettings,
    progress: LearnerProgress,
    step: int,
    schedule: Schedule | None = None,
) -> float:
    """The step's learning rate. A job of epochs anneals from the rate of its first step."""
    if schedule is None:
        return _usual_rate(settings, progress, step, step - progress.began)
    warming = step - max(progress.began, schedule.warm_step)
    samples = progress.samples + (step - progress.step) * settings.batch_size
    share = annealed_share(schedule.epochs_done(samples) / schedule.epochs)
    return share * _usual_rate(settings, progress, schedule.first_step, warming)


def _usual_rate(
    settings: LearnerSettings, progress: LearnerProgress, step: int, warming: int
) -> float:
    """The rate of `step`, after `warming` steps of its warm-up.

    It is gentle for weights that were trained before this optimiser began: Adam's first steps move
    every weight by the whole rate, and a run's first games are few.
    """
    step -= progress.course.steps_back
    scale = progress.rate_scale * progress.course.rate_share
    if not progress.from_model:
        return scale * learning_rate(settings, step, began=step - warming)
    rate = learning_rate(settings, step, began=step - settings.warmup_steps)  # as if it were warm
    if progress.is_fine_tuning:
        rate = min(rate, settings.fine_tuning_rate)
    warmth = min(1, (warming + 1) / max(1, settings.fine_tuning_warmup_steps))
    return scale * warmth * rate


def spell_steps(settings: LearnerSettings, samples_per_second: float) -> int:
    """The steps that fit in a spell at the latest speed, and at least one."""
    return max(1, int(SPELL_SECONDS * samples_per_second / settings.batch_size))
