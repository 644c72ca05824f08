"""A live learner's feed, when the shards change behind it."""

import os
import shutil
import threading

import pytest

from kifumill_core.store.reader import read_game_batches
from tests.learning import run_with_games, tiny_config
from trainer.learner.feed import FeedState, LiveFeed


@pytest.mark.parametrize("restored", [False, True])
def test_games_after_a_cut_or_a_restore_are_read_and_paid_for(tmp_path, restored):
    run, state = run_with_games(tmp_path / "run", range(2), 20), FeedState()
    shutil.copytree(run.path, tmp_path / "backup")
    run_with_games(run.path, range(2, 8), 20)
    feed = LiveFeed(run, tiny_config(held_out=0, samples_per_position=1).learner, state)
    feed.load(threading.Event())
    if restored:
        shutil.rmtree(run.path)
        shutil.copytree(tmp_path / "backup", run.path)
    else:
        second = list(read_game_batches(run))[1]
        os.truncate(second.path, second.frame.end)
    feed.refresh()
    state.tokens = 0
    run_with_games(run.path, [9], 20)
    feed.refresh()
    assert state.tokens == list(read_game_batches(run))[-1].games[0].full_search.sum() > 0
