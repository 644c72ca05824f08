import numpy as np
import pytest

from kifumill_core.formats.scale_fit import LEAST_POSITIONS, ScoreTable


def fitted(*parts):
    table = ScoreTable()
    for scores, points in parts:
        table.add(scores, points)
    return table.fit()


def played(scale, count=100_000):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 900, count).clip(-3000, 3000).astype(np.int16)
    return scores, (rng.random(count) < 1 / (1 + np.exp(-scores / scale))).astype(float)


@pytest.mark.parametrize("scale", [150, 600, 756, 2000])
def test_the_scale_by_which_results_were_drawn_is_found(scale):
    assert fitted(played(scale)) == pytest.approx(scale, rel=0.03)


def test_a_draw_is_half_a_win():
    scores, points = np.full(2000, 500), np.tile([1, 0.5], 1000)
    assert fitted((scores, points)) == pytest.approx(500 / np.log(3))


def test_mates_huge_scores_and_missing_labels_do_not_count():
    upsets = np.array([30000, -32768, 3001, 100] * 500, np.int16), np.tile([0, 1, 0, np.nan], 500)
    unscored = np.full(500, np.nan), np.ones(500)
    assert fitted(played(600), upsets, unscored) == fitted(played(600))


def test_there_is_no_fit_unless_enough_scores_say_something_of_the_results():
    scores, points = played(600, LEAST_POSITIONS)
    assert fitted((scores, points))
    assert fitted((scores[1:], points[1:])) is None
    for senseless in (1 - points, np.full_like(points, 0.5), (1 + np.sign(scores)) / 2):
        assert fitted((scores, senseless)) is None
    assert fitted((0 * scores, points)) is None
