"""The replay window, and how games and tokens reach it."""

import dataclasses
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.replay import window as replay
from kifumill_core.replay.samples import game_samples, take
from kifumill_core.replay.window import Window, window_size
from kifumill_core.store.reader import read_games
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import run_with_games, tiny_config
from trainer.learner import feed as feed_module
from trainer.learner.feed import ArchiveFeed, FeedState, LiveFeed
from trainer.learner.prefetch import Prefetcher


def contents(window):
    """Random search values tell the samples apart."""
    batches = window.without_mirroring(10**6, 1000, np.random.default_rng(0))
    return {value for batch in batches for value in batch.search_values.tolist()}


def loaded(kind, run, state=None, **changes):
    feed = kind(run, tiny_config(**changes).learner, state or FeedState())
    feed.load(threading.Event())
    return feed


def claims(feed, samples=10):
    return sum(1 for _ in iter(lambda: feed.claim(samples), False))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 30), st.lists(st.integers(0, 40), min_size=1, max_size=8))
def test_the_window_holds_the_newest_samples_with_their_own_targets(capacity, sizes):
    """Targets here average 6 entries, so the policy ring both wraps and runs out of room."""
    samples = game_samples([random_game(seed, 80) for seed in range(6)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_POLICY_ENTRIES", 4)
        patch.setattr(replay, "MAX_MOVES", 12)
        window = Window(capacity)
    for rows in np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1], dtype=int)):
        window.add(take(samples, rows))
    rows = np.arange(sum(sizes))[-capacity:]
    while samples.policy_counts[rows].sum() > 4 * capacity + 12:
        rows = rows[1:]
    newest = take(samples, rows)
    assert window.is_full == (sum(sizes) >= capacity or len(rows) < sum(sizes))
    assert contents(window) == set(newest.search_values.tolist())
    whole = replay.encode(samples, np.zeros(samples.rows, np.bool_))
    for batch in window.without_mirroring(capacity, capacity, np.random.default_rng(0)):
        rows = [whole.search_values.tolist().index(value) for value in batch.search_values]
        np.testing.assert_array_equal(batch.policy(), whole.policy()[rows])
        np.testing.assert_array_equal(batch.features, whole.features[rows])


@pytest.mark.parametrize(("mirror", "views"), [(False, 1), (True, 2)])
def test_draws_cover_the_newest_samples_up_to_the_limit(mirror, views):
    samples, window = game_samples([random_game(0, 30)]), Window(100)
    window.add(samples)
    window.limit = 10
    batch = window.draw(400, np.random.default_rng(0), mirror)
    assert set(batch.search_values) == set(samples.search_values[-10:])
    assert len(np.unique(batch.features, axis=0)) == 10 * views


def test_the_window_takes_everything_at_first_then_grows_ever_more_slowly():
    limits = LearnerSettings(min_window=1000, max_window=50_000)
    sizes = [window_size(limits, positions) for positions in (0, 600, 1000, 10**4, 10**5, 10**9)]
    assert sizes == [0, 600, 1000, 3133, 12_663, 50_000]


def test_whole_games_are_held_out(tmp_path):
    run = run_with_games(tmp_path, range(20))
    feed = loaded(LiveFeed, run, validation_samples=1000)
    training, held_out = contents(feed.training), contents(feed.held_out)
    games = [set(game.search_values.tolist()) for game in read_games(run)]
    assert 0 < len(held_out) < len(training) and not training & held_out
    assert all(game <= training or game <= held_out for game in games)


def test_each_new_position_pays_for_a_bounded_number_of_samples_even_across_a_restart(tmp_path):
    state, changes = FeedState(), {"held_out": 0, "samples_per_position": 2}
    feed = loaded(LiveFeed, run_with_games(tmp_path, range(2), 20), state, **changes)
    assert claims(feed) == 8
    run = run_with_games(tmp_path, [2], 20)
    feed.refresh()
    assert claims(feed) == 4
    run_with_games(tmp_path, [3], 15)
    restarted = loaded(LiveFeed, run, state, **changes)
    assert (len(restarted.training), claims(restarted)) == (75, 3)


def test_the_value_horizon_reaches_the_window(tmp_path):
    run = run_with_games(tmp_path, [0])
    expected = game_samples(list(read_games(run)), value_horizon=3).search_values
    assert contents(loaded(LiveFeed, run, held_out=0, value_horizon=3).training) == set(expected)


def test_training_waits_for_enough_positions(tmp_path):
    feed = loaded(LiveFeed, run_with_games(tmp_path, [0], 20), held_out=0, start_positions=21)
    assert claims(feed) == 0
    run_with_games(tmp_path, [1], 20)
    feed.refresh()
    assert claims(feed) == 16


def test_a_learner_that_is_behind_is_owed_no_more_than_its_window(tmp_path):
    feed = loaded(LiveFeed, run_with_games(tmp_path, []), held_out=0, max_window=50)
    run_with_games(tmp_path, range(10))
    feed.refresh()
    assert claims(feed) == 20


def test_a_restart_reads_the_window_and_not_the_history(tmp_path, monkeypatch):
    run, expanded = run_with_games(tmp_path, range(40), 10), []
    monkeypatch.setattr(
        feed_module, "game_samples", lambda games, _: expanded.extend(games) or game_samples(games)
    )
    feed = loaded(LiveFeed, run, held_out=0, max_window=30)
    assert [game.seed for game in expanded] == [37, 38, 39]
    assert len(feed.training) == 30


def test_a_learner_that_cannot_read_fast_enough_skips_to_the_newest_games(tmp_path, monkeypatch):
    feed = loaded(LiveFeed, run_with_games(tmp_path, []), held_out=0, max_window=20)
    run = run_with_games(tmp_path, range(20), 10)
    monkeypatch.setattr(feed_module, "_READING_SECONDS", -1)  # one stored batch at a time
    for _ in range(3):
        feed.refresh()
    newest = game_samples(list(read_games(run))[-2:])
    assert contents(feed.training) == set(newest.search_values.tolist())


def test_train_reaches_all_of_a_run_that_is_larger_than_its_window(tmp_path):
    run, state, seen = run_with_games(tmp_path, range(12), 10), FeedState(), set()
    for _ in range(2):  # the second start goes on where the first stopped
        feed = loaded(ArchiveFeed, run, state, held_out=0, max_window=30)
        seen |= contents(feed.training)
        for _ in range(3):
            assert feed.claim(10)
            feed.refresh()
            seen |= contents(feed.training)
    assert seen == set(game_samples(list(read_games(run))).search_values.tolist())


def test_train_uses_a_lone_game_even_if_it_falls_to_validation(tmp_path):
    for seed in range(6):
        feed = loaded(ArchiveFeed, run_with_games(tmp_path / str(seed), [seed], 10), held_out=0.5)
        assert (len(feed.training), len(feed.held_out)) == (10, 0)


def test_train_says_so_when_there_is_nothing_to_learn(tmp_path):
    run = run_with_games(tmp_path, [])
    replayed = dataclasses.replace(random_game(0, 9), full_search=np.zeros(9, np.bool_))
    for games in ([], [replayed]):
        GameWriter(run).append(games)
        with pytest.raises(KifumillError, match="no positions to learn from"):
            loaded(ArchiveFeed, run)


def test_the_next_minibatch_is_drawn_during_a_step_and_never_between_steps():
    drawn, drawing = [], threading.Event()

    def draw():
        drawn.append(len(drawn) + 1)
        if threading.current_thread() is not threading.main_thread():
            drawing.set()
        return drawn[-1]

    with Prefetcher(draw, ahead=True) as minibatches:
        for step in (1, 2, 3):
            with minibatches.next() as batch:
                assert batch == step and drawing.wait(60)
            assert len(drawn) == step + 1
            drawing.clear()
