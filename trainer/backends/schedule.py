"""What changes from step to step, the same on every back end."""

from kifumill_core.config.learning import LearnerSettings

_AVERAGED_SHARE = 0.1
"""The average spans at most this share of the steps so far, so that it never lags far."""


def learning_rate(settings: LearnerSettings, step: int) -> float:
    """A linear warm-up, then an exponential decay to a floor. Steps count from 0."""
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    halvings = (step - settings.warmup_steps) / settings.halving_steps
    return settings.learning_rate * max(settings.rate_floor, 0.5**halvings)


def average_share(settings: LearnerSettings, steps: int) -> float:
    """How far the average moves towards the weights, from 0 to 1, once `steps` are taken."""
    return 1 / max(1, min(settings.average_steps, _AVERAGED_SHARE * steps))
