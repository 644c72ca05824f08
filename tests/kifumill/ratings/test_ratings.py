import shutil
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest

from kifumill.arena.elo import ELO_PER_LOGIT, Z_95
from kifumill.ratings.anchors import rate_model, rating_search
from kifumill.ratings.fit import fit_ratings
from kifumill.ratings.rater import Pace, rate_run, run_rater
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import prune_models, publish_model
from kifumill_core.run.ratings import Match, read_history, read_ratings, write_history
from kifumill_core.system.errors import KifumillError
from tests.delivery import wait_for
from tests.watching import publish

SAMPLE = Path(__file__).parents[2] / "data" / "formats" / "ratings-1.json"
# Games this short are all drawn, which is enough to become an anchor here.
QUICK = ["rating.games=2", "rating.simulations=2", "selfplay.max_plies=6", "rating.share=1"]
CONFIG = load_config(None, [*QUICK, "rating.anchor_score=0.5", "rating.interval_seconds=0.01"])


@pytest.fixture
def run(tmp_path):
    run = RunFolder.create(tmp_path)
    for seed in range(5):
        publish_model(run, random_model(NetworkSettings(blocks=1, channels=8), seed), "learner")
    return run


def test_ratings_add_up_along_a_chain_and_so_do_their_variances():
    matches = [Match(generation, generation - 1, 0.75, 4000, 4000, 16) for generation in (1, 2)]
    first, second, third = fit_ratings(matches, {0: 0, 1: 0, 2: 0})
    assert (first.elo, first.low, first.high) == (0, 0, 0)
    assert (second.elo, third.elo) == pytest.approx((190.85, 381.7), abs=0.2)
    assert second.high - second.elo == pytest.approx(12.43, abs=0.05)
    assert third.high - third.elo == pytest.approx(12.43 * 2**0.5, abs=0.05)


def test_a_long_chain_of_sweeps_stays_finite_and_rising():
    matches = [Match(n, n - back, 1.0, 24, 12, 16) for n in range(1, 60) for back in (1, 2)[:n]]
    elos = [rating.elo for rating in fit_ratings(matches, dict.fromkeys(range(60), 0))]
    assert elos == sorted(elos)
    assert 5_000 < elos[-1] < 50_000


@pytest.mark.parametrize("seed", range(5))
def test_on_any_graph_the_fit_is_the_likeliest_and_its_intervals_are_the_dense_inverses(seed):
    rng, models = np.random.default_rng(seed), 40
    pairs = [(model, rng.integers(model)) for model in range(1, models)]
    pairs += [rng.choice(models, 2, replace=False) for _ in range(20 * seed)]
    matches = [Match(3 * a, 3 * b, rng.random(), 24, rng.uniform(5, 40), 16) for a, b in pairs]
    ratings = fit_ratings(matches, dict.fromkeys(range(0, 3 * models, 3), 0))
    signs = np.array([np.eye(models)[a] - np.eye(models)[b] for a, b in pairs])[:, 1:]
    logits = np.array([rating.elo for rating in ratings[1:]]) / ELO_PER_LOGIT
    expected = 1 / (1 + np.exp(-signs @ logits))
    trials = np.array([match.effective_games + 0.5 for match in matches])
    points = [match.effective_games * match.score + 0.25 for match in matches]
    assert signs.T @ (points - trials * expected) == pytest.approx(0, abs=1e-6)
    covariance = np.linalg.inv((signs.T * trials * expected * (1 - expected)) @ signs)
    margins = Z_95 * ELO_PER_LOGIT * np.sqrt(covariance.diagonal())
    assert [rating.high - rating.elo for rating in ratings[1:]] == pytest.approx(margins, rel=1e-4)
    assert [rating.games for rating in ratings[1:]] == (24 * np.abs(signs).sum(0)).tolist()


@pytest.mark.parametrize(("considered", "rated"), [(4, 4), (8, 8), (32, 8)])
def test_the_raters_search_has_two_simulations_for_each_move(considered, rated):
    search = rating_search(load_config(None, [f"search.considered_moves={considered}"]))
    assert (search.simulations, search.considered_moves) == (16, rated)


@pytest.mark.slow
def test_rating_resumes_and_its_anchors_outlive_retention(run):
    run.model(1).with_suffix(".keep").touch()  # the user's
    rate_run(run, CONFIG, -1, 2, threading.Event())
    history = read_history(run)
    assert [(match.generation, match.anchor) for match in history.matches] == [(2, 0), (4, 0)]
    rate_run(run, load_config(None, QUICK), -1, 4, threading.Event())
    assert read_history(run).matches[:2] == history.matches
    assert [rating.generation for rating in read_ratings(run)] == [0, 1, 2, 3, 4]
    prune_models(run, keep=1)
    assert run.generations() == [0, 1, 4]


@pytest.mark.slow
def test_the_model_of_half_the_positions_is_kept_and_played(run):
    for generation, positions in enumerate((1000, 1400, 1420, 2000), 1):
        publish(run, generation, positions=positions)
    config = load_config(None, QUICK)
    for generation in (1, 2, 3):
        rate_model(run, config, -1, generation, lambda: True)
    prune_models(run, keep=1)
    assert run.generations() == [0, 1, 2, 4]
    for _ in range(2):
        rate_run(run, config, -1, 1, threading.Event())
    (gain,) = read_history(run).doublings
    assert (gain.generation, gain.earlier, gain.step, gain.elo) == (4, 1, 400, 0)


@pytest.fixture
def cut_short(run):
    """Stopped after the first round of a match of 70 games, between models 3 and 1."""
    for generation, positions in enumerate((200_000, 270_000, 400_000), 1):
        publish(run, generation, positions=positions)
    config = load_config(None, [*QUICK, "rating.doubling_games=70"])
    rate_model(run, config, -1, 3, lambda: not read_history(run).unfinished)
    history = read_history(run)
    assert (history.unfinished.games, history.doublings, len(history.matches)) == (64, (), 1)
    return config


@pytest.mark.slow
def test_a_doublings_match_goes_on_after_a_stop_though_a_newer_model_has_come(run, cut_short):
    publish(run, 4, positions=410_000)
    prune_models(run, keep=1)
    history = read_history(run)
    won = msgspec.structs.replace(history.unfinished, score=1.0)
    write_history(run, msgspec.structs.replace(history, unfinished=won))
    rate_run(run, cut_short, -1, 1, threading.Event())
    history = read_history(run)
    (gain,) = history.doublings
    assert (gain.generation, gain.earlier, gain.games, history.unfinished) == (3, 1, 70, None)
    assert history.matches[1].score == pytest.approx(67 / 70)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rating.simulations=4", "rating.doubling_games=4"])
def test_a_doublings_match_begins_again_with_other_settings(run, cut_short, change):
    config = load_config(None, [*QUICK, "rating.doubling_games=70", change])
    rate_model(run, config, -1, 3, lambda: False)
    assert (read_history(run).unfinished, read_history(run).doublings) == (None, ())


@pytest.mark.slow
def test_the_rater_finishes_a_match_with_no_new_model_to_rate(run, cut_short):
    run.model(4).unlink()
    stop = threading.Event()
    rater = threading.Thread(target=run_rater, args=(run, cut_short, -1, stop), daemon=True)
    rater.start()
    try:
        wait_for(lambda: read_history(run).doublings, seconds=60)
    finally:
        stop.set()
        rater.join()
    assert [gain.games for gain in read_history(run).doublings] == [70]


@pytest.mark.slow
def test_a_rated_run_can_be_anchored_to_an_engine(run, monkeypatch):
    rate_run(run, CONFIG, -1, 1, threading.Event())
    config = load_config(None, [*QUICK, "rating.engine=fairy-300", "rating.engine_games=2"])
    with monkeypatch.context() as patch, pytest.raises(KifumillError, match="apt install"):
        patch.setattr(shutil, "which", lambda *_, **__: None)
        rate_run(run, config, -1, 1, threading.Event())
    if not shutil.which("fairy-stockfish", path="/usr/games"):
        pytest.skip("apt install fairy-stockfish")
    rate_run(run, config, -1, 1, threading.Event())
    history = read_history(run)
    assert (history.zero, [each.games for each in history.engine_matches]) == ("fairy-300", [2])


def test_the_rater_rates_the_newest_model_until_stopped(run):
    stop = threading.Event()
    rater = threading.Thread(target=run_rater, args=(run, CONFIG, -1, stop), daemon=True)
    rater.start()
    while rater.is_alive() and not read_ratings(run):
        rater.join(0.05)
    stop.set()
    rater.join()
    assert [rating.generation for rating in read_ratings(run)] == [0, 4]


def test_the_pace_waits_out_time_that_is_not_yet_earned():
    class Clocks:
        wall, cpu = 100.0, 7.0

        def wait(self, seconds):
            self.wall += seconds

    clocks = Clocks()
    pace = Pace(0.1, clocks, lambda: clocks.wall, lambda: clocks.cpu)
    for _ in range(3):
        clocks.wall, clocks.cpu = clocks.wall + 1, clocks.cpu + 2
        assert pace.go_on()
    assert clocks.wall == pytest.approx(160)


def test_format_2_opens(run):
    run.ratings.parent.mkdir(exist_ok=True)
    shutil.copy(SAMPLE.with_name("ratings-2.json"), run.ratings)
    assert msgspec.json.encode(history := read_history(run)) == run.ratings.read_bytes().strip()
    assert history.doublings and history.engine_matches and history.zero


def test_format_1_opens_and_others_are_refused(run):
    run.ratings.parent.mkdir(exist_ok=True)
    shutil.copy(SAMPLE, run.ratings)
    history = read_history(run)
    assert (history.anchors, history.matches) == ((0, 3), (Match(3, 0, 0.75, 24, 20.0, 16),))
    assert [rating.elo for rating in history.ratings] == [0, 185.2]
    for text, message in (('{"format": 3}', "upgrade"), ('{"format', "damaged")):
        run.ratings.write_text(text)
        with pytest.raises(KifumillError, match=message):
            read_ratings(run)
