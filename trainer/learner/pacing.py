"""How many steps to take next, and at what rate. There are no clocks here."""

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.replay.window import window_size
from kifumill_core.run.training_files import Schedule
from trainer.backends.schedule import annealed_share, learning_rate
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.feeds.feed import FeedState

SPELL_SECONDS = 1.0
"""Training between two looks at the losses, the new games and the signal to stop."""


def allowed_steps(
    state: FeedState, settings: LearnerSettings, new_samples: int, run_positions: int
) -> int:
    """Add tokens for new samples, and give the steps that the tokens now allow.

    A learner that is behind saves up no more than a full window would allow.
    """
    rate = settings.samples_per_position
    if new_samples:
        most = max(rate * window_size(settings, run_positions), settings.batch_size)
        state.tokens = min(state.tokens + rate * new_samples, most)
    return int(state.tokens // settings.batch_size)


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
    if not progress.from_model:
        return progress.rate_scale * learning_rate(settings, step, began=step - warming)
    rate = learning_rate(settings, step, began=step - settings.warmup_steps)  # as if it were warm
    if progress.descent and progress.descent.fine_tuning:
        rate = min(rate, settings.fine_tuning_rate)
    warmth = min(1, (warming + 1) / max(1, settings.fine_tuning_warmup_steps))
    return progress.rate_scale * warmth * rate


def spell_steps(settings: LearnerSettings, samples_per_second: float) -> int:
    """The steps that fit in a spell at the latest speed, and at least one."""
    return max(1, int(SPELL_SECONDS * samples_per_second / settings.batch_size))
