"""How much training new games allow."""

import pytest

from kifumill_core.config.learning import LearnerSettings
from trainer.learner.feeds.feed import FeedState
from trainer.learner.pacing import BACKLOG_SECONDS, Allowance

SETTINGS = LearnerSettings(samples_per_position=4, max_window=100_000)


@pytest.mark.parametrize(("speed", "samples"), [(10_000, 4), (2700, 2.7), (300, 0.3)])
def test_a_slow_learner_sees_positions_less_often_and_nothing_piles_up(speed, samples):
    allowance, state = Allowance(SETTINGS), FeedState()
    for _ in range(1000):  # seconds, with 1,000 positions in each
        allowance.steps(state, 1000, 10**7, speed)
        state.tokens -= min(state.tokens, speed)
        assert state.tokens < BACKLOG_SECONDS * speed + 4000
    assert allowance.samples_per_position == pytest.approx(samples, rel=0.1)


def test_a_burst_of_games_gets_all_its_training():
    allowance, state = Allowance(SETTINGS), FeedState()
    for new in (50_000, 100):
        assert allowance.steps(state, new, 10**7, 1000) == 200_000 // SETTINGS.batch_size
