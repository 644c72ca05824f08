"""How a growing run's games reach the window, and how much training they allow."""

import dataclasses
import os
import shutil
import threading

import numpy as np
import pytest

from kifumill_core.replay.samples import game_samples, unroll_batches
from kifumill_core.store.reader import read_game_batches, read_games
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import contents, run_with_games, tiny_config, wait_until
from trainer.learner.feeds import feed as feed_module
from trainer.learner.feeds import live
from trainer.learner.feeds.feed import FeedState, Share
from trainer.learner.feeds.live import LiveFeed
from trainer.learner.pacing import Allowance


def new_feed(run, state=None, share=Share(), **changes):  # noqa: B008
    settings = tiny_config(**{"held_out": 0, **changes}).learner
    return LiveFeed(run, settings, state or FeedState(), share)


def caught_up(feed):
    while not feed.refresh():
        pass
    return feed


def newest_values(run, rows):
    return set(game_samples(list(read_games(run))).search_values[-rows:].tolist())


@pytest.fixture
def slow_reader(monkeypatch):
    """It reads one stored batch between two looks."""
    monkeypatch.setattr(live, "_READING_SECONDS", -1)
    monkeypatch.setattr(live, "_GROUP_POSITIONS", 1)


def test_whole_games_are_held_out(tmp_path):
    run = run_with_games(tmp_path, range(20))
    feed = caught_up(new_feed(run, held_out=0.25, validation_samples=1000))
    training, held_out = contents(feed.training), contents(feed.held_out)
    games = [set(game.search_values.tolist()) for game in read_games(run)]
    assert 0 < len(held_out) < len(training) and not training & held_out
    assert all(game <= training or game <= held_out for game in games)


def test_each_sample_counts_as_new_once_even_across_a_restart(tmp_path):
    state = FeedState()
    feed = caught_up(new_feed(run_with_games(tmp_path, range(2), 20), state))
    assert (feed.take_new_samples(), feed.take_new_samples()) == (40, 0)
    run = run_with_games(tmp_path, [2], 20)
    assert caught_up(feed).take_new_samples() == 20
    run_with_games(tmp_path, [3, 4], 15)
    restarted = caught_up(new_feed(run, state))
    assert (len(restarted.training), restarted.take_new_samples()) == (90, 30)


def test_a_learner_that_is_behind_saves_up_no_more_than_a_full_window_allows():
    settings, state = tiny_config(max_window=64, samples_per_position=2).learner, FeedState()
    steps = [Allowance(settings).steps(state, new, 10**6, 0) for new in (7, 1, 0, 10**6)]
    assert steps == [0, 1, 1, 8]


def test_the_value_horizon_reaches_the_window(tmp_path):
    run = run_with_games(tmp_path, [0])
    expected = game_samples(list(read_games(run)), value_horizon=3).search_values
    assert contents(caught_up(new_feed(run, value_horizon=3)).training) == set(expected)


def test_training_starts_on_the_newest_games_before_the_window_is_full(tmp_path, slow_reader):
    run = run_with_games(tmp_path, range(10), 10)
    feed = new_feed(run, start_positions=11, max_window=60)
    for rows, is_ready in ((10, False), (20, True)):
        assert not feed.refresh()
        assert (contents(feed.training), feed.is_ready()) == (newest_values(run, rows), is_ready)
    run_with_games(tmp_path, [10], 10)
    assert contents(caught_up(feed).training) == newest_values(run, 60)
    run_with_games(tmp_path, [11], 10)
    assert contents(caught_up(feed).training) == newest_values(run, 60)


def test_a_restart_reads_a_window_of_samples_however_many_plies_that_takes(tmp_path, monkeypatch):
    run, read = run_with_games(tmp_path, []), []
    for seed in range(40):
        capped = dataclasses.replace(random_game(seed, 20), full_search=np.arange(20) % 4 == 0)
        GameWriter(run).append([capped])

    def unroll(batches, wanted, horizon):
        read.extend(np.concatenate([batch.table["seed"] for batch in batches])[wanted].tolist())
        return unroll_batches(batches, wanted, horizon)

    monkeypatch.setattr(feed_module, "unroll_batches", unroll)
    assert contents(caught_up(new_feed(run, max_window=30)).training) == newest_values(run, 30)
    assert sorted(read) == list(range(34, 40))


def test_a_reader_that_cannot_keep_up_always_takes_the_newest_games(tmp_path, slow_reader):
    run = run_with_games(tmp_path, [0], 10)
    feed = caught_up(new_feed(run, max_window=30))
    for turn in range(1, 8):
        run_with_games(tmp_path, range(4 * turn, 4 * turn + 4), 10)
        feed.refresh()
        assert newest_values(run, 10) <= contents(feed.training)
    assert len(feed._gaps) <= 3


def test_a_burst_leaves_just_the_newest_samples_and_later_ones_push_out_its_oldest(tmp_path):
    run = run_with_games(tmp_path, [0], 10)
    feed = caught_up(new_feed(run, max_window=25))
    for seeds in (range(1, 9), [9]):
        run_with_games(tmp_path, seeds, 10)
        assert contents(caught_up(feed).training) == newest_values(run, 25)


def test_ranks_share_the_games_and_the_window(tmp_path):
    run = run_with_games(tmp_path, range(3), 10)
    GameWriter(run).append([random_game(seed, 10) for seed in range(3, 8)])
    feeds = [caught_up(new_feed(run, share=Share(rank, 2), max_window=60)) for rank in range(2)]
    first, second = (contents(feed.training) for feed in feeds)
    assert len(first) == len(second) == 30 and first | second == newest_values(run, 60)


def test_a_thread_reads_beside_the_learner_and_its_failure_reaches_it(tmp_path, monkeypatch):
    feed = new_feed(run_with_games(tmp_path, [0], 10))
    with feed.reading(threading.Event()):
        run_with_games(tmp_path, [1], 10)
        wait_until(lambda: len(feed.training) == 20)

        def refuse(*_, **__):
            raise KifumillError("upgrade kifumill")

        monkeypatch.setattr(live, "read_game_batches", refuse)
        with pytest.raises(KifumillError, match="upgrade"):
            wait_until(lambda: feed.take_new_samples() < 0)


def test_a_damaged_batch_is_reported_and_the_rest_are_read(tmp_path, caplog):
    run = run_with_games(tmp_path, range(3), 10)
    last = list(read_game_batches(run))[-1]
    with last.path.open("r+b") as file:
        file.seek(last.frame.end - 5)
        file.write(b"oops")
    feed = caught_up(new_feed(run))
    assert len(caught_up(feed).training) == 20 and "skipped damage" in caplog.text


@pytest.mark.parametrize("restored", [False, True])
def test_games_after_a_cut_or_a_restore_are_read_and_count_as_new(tmp_path, restored):
    run = run_with_games(tmp_path / "run", range(2), 20)
    shutil.copytree(run.path, tmp_path / "backup")
    run_with_games(run.path, range(2, 8), 20)
    feed = caught_up(new_feed(run))
    if restored:
        shutil.rmtree(run.path)
        shutil.copytree(tmp_path / "backup", run.path)
    else:
        second = list(read_game_batches(run))[1]
        os.truncate(second.path, second.frame.end)
    assert caught_up(feed).take_new_samples() == 160
    run_with_games(run.path, [9], 20)
    assert caught_up(feed).take_new_samples() == 20
