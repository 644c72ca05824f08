import math
import random

import pytest

from generator.matches.referee import Played
from kifumill.arena.elo import estimate, estimate_match
from tests.games import random_game


def width(result):
    low, high = result.score_interval()
    return high - low


def test_three_wins_in_four_is_191_elo():
    assert estimate([[1, 1], [1, 0]] * 50).elo(0.75) == pytest.approx(190.85, abs=0.01)


@pytest.mark.parametrize("score", [0.0, 0.5, 1.0])
def test_a_sweep_has_a_finite_interval_of_some_width(score):
    result = estimate([[score, score]] * 100)
    assert 0.01 < width(result) < 0.06
    assert all(math.isfinite(result.elo(end)) for end in result.score_interval())


def test_half_a_point_short_of_a_sweep_has_its_whole_interval():
    result = estimate([[1, 1]] * 9 + [[1, 0.5]])
    high = result.score_interval()[1]
    assert result.elo(high) == pytest.approx(400 * math.log10(high / (1 - high)))


def test_pairs_that_their_opening_decides_tell_more_than_pairs_won_twice():
    assert 3 * width(estimate([[1, 0]] * 100)) < width(estimate([[1, 1], [0, 0]] * 50))


@pytest.mark.parametrize(("black", "white"), [(0.5, 0.5), (0.9, 0.4), (0.95, 0.9)])
def test_the_interval_holds_the_true_score_19_times_in_20(black, white):
    draws, held = random.Random(1), 0
    for _ in range(1000):
        pairs = [[draws.random() < black, draws.random() < white] for _ in range(50)]
        low, high = estimate(pairs).score_interval()
        held += low <= (black + white) / 2 <= high
    assert 930 <= held <= 995


def test_repeating_a_pair_does_not_narrow_the_interval():
    game = random_game(1)
    played = [Played(number, ("black", "white")[number % 2], game) for number in range(100)]
    assert width(estimate_match(played)) == pytest.approx(width(estimate_match(played[:2])))
