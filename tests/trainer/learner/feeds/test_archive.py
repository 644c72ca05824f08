"""`train` on the games that a run holds."""

import dataclasses
import threading

import numpy as np
import pytest

from kifumill_core.replay.samples import game_samples
from kifumill_core.store.reader import read_games
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import contents, run_with_games, tiny_config
from trainer.learner.feeds.archive import ArchiveFeed
from trainer.learner.feeds.feed import FeedState, Share


def new_feed(run, state=None, **changes):
    return ArchiveFeed(run, tiny_config(**changes).learner, state or FeedState(), Share())


def test_it_reaches_all_of_a_run_that_is_larger_than_its_window(tmp_path):
    run, state, seen = run_with_games(tmp_path, range(12), 10), FeedState(), set()
    for _ in range(2):  # the second start goes on where the first stopped
        feed = new_feed(run, state, held_out=0, max_window=30)
        with feed.reading(threading.Event()):
            for _ in range(4):
                feed.draw(10, np.random.default_rng(0))
                seen |= contents(feed.training)
    assert seen == set(game_samples(list(read_games(run))).search_values.tolist())


def test_it_uses_a_lone_game_even_if_that_falls_to_validation(tmp_path):
    for seed in range(6):
        feed = new_feed(run_with_games(tmp_path / str(seed), [seed], 10), held_out=0.5)
        with feed.reading(threading.Event()):
            assert (len(feed.training), len(feed.held_out)) == (10, 0)


def test_it_says_so_when_there_is_nothing_to_learn(tmp_path):
    run = run_with_games(tmp_path, [])
    replayed = dataclasses.replace(random_game(0, 9), full_search=np.zeros(9, np.bool_))
    for games in ([], [replayed]):
        GameWriter(run).append(games)
        refusal = pytest.raises(KifumillError, match="no positions to learn from")
        with refusal, new_feed(run).reading(threading.Event()):
            pass


def test_a_larger_share_holds_out_no_game_that_was_trained_on(tmp_path):
    run, state = run_with_games(tmp_path, range(8), 10), FeedState()
    with (first := new_feed(run, state, held_out=0)).reading(threading.Event()):
        run_with_games(tmp_path, range(8, 16), 10)
    with (second := new_feed(run, state, held_out=0.5)).reading(threading.Event()):
        assert len(second.held_out) and not contents(second.held_out) & contents(first.training)
