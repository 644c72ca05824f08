"""What changes from step to step, the same on every back end."""

from kifumill_core.config.learning import LearnerSettings

_AVERAGED_SHARE = 0.1
"""The average spans at most this share of the steps so far, so that it never lags far."""
_ANNEALING_SHARE = 0.3
"""The last part of a job of epochs, over which the rate falls in a straight line to 0."""


def learning_rate(settings: LearnerSettings, step: int, began: int = 0) -> float:
    """An exponential decay to a floor, with a linear warm-up from the step `began`. Both from 0."""
    warmth = min(1, (step - began + 1) / max(1, settings.warmup_steps))
    halvings = max(0, step - settings.warmup_steps) / settings.halving_steps
    return settings.learning_rate * warmth * max(settings.rate_floor, 0.5**halvings)


def annealed_share(done: float) -> float:
    """The share of the rate that is left when this share of a job is done. It holds, then falls."""
    return min(1, max(0, 1 - done) / _ANNEALING_SHARE)


def average_share(settings: LearnerSettings, steps: int) -> float:
    """How far the average moves towards the weights, from 0 to 1, once `steps` are taken."""
    return 1 / max(1, min(settings.average_steps, _AVERAGED_SHARE * steps))
