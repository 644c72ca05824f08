"""Which matches rate a model, with results that are made up."""

from typing import get_args

import numpy as np
import pytest

from generator.matches.engines import LADDER
from kifumill.arena.elo import Estimate
from kifumill.ratings.curve import with_curve
from kifumill.ratings.pairing import Age, Pairing
from kifumill_core.config import Config
from kifumill_core.config.rating import RatingSettings, Rung
from kifumill_core.run.ratings import EngineMatch, History, Match
from scripts.experiments import simulate_steering as simulated

AGES = {model: Age(100_000 * model, model) for model in range(1, 41)}
SETTINGS = RatingSettings()


def pairing(model, kept=range(41), ages=AGES):
    return Pairing(model, ages, kept, SETTINGS)


def test_a_high_score_makes_an_anchor_of_the_next_model_and_never_of_its_own():
    history = History(anchors=(0,))
    for model, score in ((1, 0.9), (2, 0.4), (3, 0.4)):
        results = {history.anchors[-1]: Estimate(score, 24, 24)}
        history = pairing(model, ages={}).with_anchor_matches(history, results)
    assert history.anchors == (0, 2)


@pytest.mark.parametrize(
    ("anchors", "kept", "half"),
    [((0,), range(41), 20), ((0, 18), range(41), 18), ((0, 10), [0, 10, 30, 39], None)],
)
def test_the_opponent_has_half_the_positions_and_is_an_anchor_if_one_has(anchors, kept, half):
    assert pairing(40, kept).half(History(anchors=anchors)) == half


def test_a_gain_is_for_one_doubling_and_is_measured_once_at_each_mark():
    history = pairing(36).with_doubling(History(), 16, Estimate(0.75, 400, 400))
    (gain,) = history.doublings
    assert gain.elo == pytest.approx(190.85 / np.log2(36 / 16), abs=0.01)
    assert gain.low < gain.elo < gain.high < gain.low + 70
    assert [pairing(model).is_doubling_due(history) for model in (35, 40)] == [True, False]


def test_a_young_run_plays_fewer_games():
    assert [pairing(model).games(400) for model in (1, 5, 40)] == [24, 100, 400]


@pytest.mark.slow
def test_the_curve_does_not_overstate_a_gain_as_a_chain_of_lucky_anchors_does():
    config = Config()
    runs = [simulated.made_up_run((150, 150, 150), config, seed) for seed in range(12)]
    chain, direct = (
        np.mean([simulated.late_error(run, simulated.rated(run, config, rater)[0]) for run in runs])
        for rater in (simulated.rate_by_chain, simulated.rate_directly)
    )
    assert abs(direct) < 50 < 100 < chain


def test_the_last_engine_that_was_not_swept_has_0_elo():
    times, matches = {0: 0.0, 1: 1.0}, (Match(1, 0, 0.75, 4000, 4000, 16),)
    played = [("gps-1", 0.0), ("fairy-300", 0.9), ("gps-1", 0.25), ("gps-3", 0.0)]
    played = tuple(EngineMatch(1, engine, score, 4000, 4000, 16) for engine, score in played)
    assert with_curve(History(matches=matches, engine_matches=played[:1]), times).zero == ""
    history = with_curve(History(matches=matches, engine_matches=played), times)
    first, second = history.ratings
    assert history.zero == "gps-1"
    assert (first.elo, second.elo) == pytest.approx((-381.7, -190.85), abs=0.2)
    assert second.high - second.elo < first.high - first.elo


def test_the_setting_offers_the_whole_ladder():
    assert get_args(Rung) == ("", *LADDER)
