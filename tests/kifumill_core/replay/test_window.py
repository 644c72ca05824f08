"""The replay window."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.replay import window as replay
from kifumill_core.replay.samples import game_samples, take
from kifumill_core.replay.window import Window, window_size
from tests.games import random_game
from tests.learning import contents


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_large_window_takes_its_memory_at_the_start():
    """In a new process, which has no freed memory to use again."""
    script = """if True:
        import psutil, time
        from kifumill_core.replay.window import Window
        before, window = psutil.Process().memory_info().rss, Window(700_000)
        while psutil.Process().memory_info().rss - before < 270e6:
            time.sleep(0.02)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_window_takes_everything_at_first_then_grows_ever_more_slowly():
    limits = LearnerSettings(min_window=1000, max_window=50_000)
    sizes = [window_size(limits, positions) for positions in (0, 600, 1000, 10**4, 10**5, 10**9)]
    assert sizes == [0, 600, 1000, 3133, 12_663, 50_000]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 30), st.lists(st.integers(-12, 12), min_size=1, max_size=8))
def test_older_samples_fill_the_room_that_is_left_and_go_first(capacity, sizes):
    """A negative size is added at the old end."""
    samples, low, high = game_samples([random_game(seed, 80) for seed in range(3)]), 100, 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_POLICY_ENTRIES", 4)
        patch.setattr(replay, "MAX_MOVES", 12)
        window = Window(capacity)
    for size in sizes:
        if size < 0:
            window.add_older(take(samples, np.arange(low + size, low)))
        else:
            window.add(take(samples, np.arange(high, high + size)))
        low, high = low + min(size, 0), high + max(size, 0)
    rows = np.arange(low, high)[-capacity:]
    while samples.policy_counts[rows].sum() > 4 * capacity + 12:
        rows = rows[1:]
    assert contents(window) == set(samples.search_values[rows].tolist())
    whole = replay.encode(samples, np.zeros(samples.rows, np.bool_))
    for minibatch in window.without_mirroring(capacity, capacity, np.random.default_rng(0)):
        rows = [whole.search_values.tolist().index(value) for value in minibatch.search_values]
        np.testing.assert_array_equal(minibatch.policy(), whole.policy()[rows])
