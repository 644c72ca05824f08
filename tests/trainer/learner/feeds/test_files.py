"""`train --data`: teacher files as minibatches."""

import threading
from collections import Counter

import numpy as np
import pytest

from kifumill_core.replay import teacher_files
from kifumill_core.replay.teacher_files import open_teacher_files
from tests.games import random_game
from tests.learning import teacher_file, tiny_config
from trainer.learner.feeds import files, split
from trainer.learner.feeds.feed import FeedState, Share
from trainer.learner.feeds.files import FileFeed, TeacherData

RECORDS = 120


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Three files of 30 blocks, of which a stretch takes 6."""
    monkeypatch.setattr(teacher_files, "BLOCK_RECORDS", 4)
    monkeypatch.setattr(files, "_STRETCH_BLOCKS", 6)
    return [
        teacher_file(tmp_path / name, [random_game(100 * number + n, 4) for n in range(30)])
        for number, name in enumerate(["a.hcpe", "b.psv", "c.hcpe3"])
    ]


def identities(features, values):
    return [
        row[:704].tobytes() + value.tobytes() for row, value in zip(features, values, strict=True)
    ]


def held(window):
    (minibatch,) = window.without_mirroring(10**6, 10**6, np.random.default_rng(0))
    return identities(minibatch.features, minibatch.search_values)


def stored(path):
    (file,) = open_teacher_files([path])
    samples = file.read(np.arange(file.blocks))
    minibatch = files.encode(samples, np.zeros(samples.rows, np.bool_))
    return identities(minibatch.features, minibatch.search_values)


def drawn(paths, rows, state=None, share=Share(), **changes):  # noqa: B008
    settings = tiny_config(**{"held_out": 0, "mirror": False, **changes}).learner
    feed = FileFeed(TeacherData(paths), settings, state or FeedState(), share, seed=0)
    with feed.reading(threading.Event()):
        minibatches = [feed.draw(12, np.random.default_rng(0)) for _ in range(rows // 12)]
    return [
        one for each in minibatches for one in identities(each.features, each.search_values)
    ], feed


def test_an_epoch_gives_every_sample_once_and_mixes_the_files_from_its_start(paths):
    by_file, (found, _) = list(map(stored, paths)), drawn(paths, 6 * RECORDS)
    first, second = found[: 3 * RECORDS], found[3 * RECORDS :]
    assert Counter(first) == Counter(second) == Counter(one for own in by_file for one in own)
    assert first != second
    for start in range(0, 3 * RECORDS, 48):
        assert all(set(first[start : start + 48]) & set(own) for own in by_file)


def test_a_restart_goes_on_where_the_last_start_stopped(paths):
    state = FeedState()
    halves = [drawn(paths, rows, state)[0] for rows in (168, 192)]
    assert halves[0] + halves[1] == drawn(paths, 3 * RECORDS)[0]


def test_ranks_share_an_epoch(paths):
    shares = [drawn(paths, 120, share=Share(rank, 3))[0] for rank in range(3)]
    assert Counter(one for share in shares for one in share) == Counter(drawn(paths, 360)[0])


def test_held_out_blocks_are_never_trained_on(paths):
    found, feed = drawn(paths, 6 * RECORDS, held_out=0.25, validation_samples=1000)
    everything = Counter(one for path in paths for one in stored(path))
    held_out = {one for one in held(feed.held_out) if everything[one] == 1}
    assert len(held_out) > 20 and not held_out & set(found)


def test_a_file_of_one_block_is_trained_on_even_if_it_falls_to_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_MIXER", np.uint64(0))
    found, feed = drawn([teacher_file(tmp_path / "a.psv", [random_game(0, 5)])], 24, held_out=0.5)
    assert (len(found), len(set(found)), len(feed.held_out)) == (24, 5, 0)


def held_out_blocks(paths, state, share=0.25, earlier_positions=0):
    """For each file, the numbers of those that are held out."""
    opened = open_teacher_files(paths)
    is_held_out = split.Split(opened, share, state, earlier_positions).is_held_out
    flags = np.split(is_held_out(np.arange(30 * len(paths))), len(paths))
    return [np.flatnonzero(own).tolist() for own in flags]


def test_more_files_in_any_order_under_any_names_hold_out_nothing_that_was_trained_on(paths):
    state, (first, second, third) = FeedState(), paths
    trained, _ = drawn([first, third], 4 * RECORDS, state, held_out=0.25)
    first = first.rename(first.with_name("renamed.hcpe"))
    _, feed = drawn([second, third, first], 12, state, held_out=0.25, validation_samples=1000)
    everything = Counter(one for path in (first, second, third) for one in stored(path))
    held_out = {one for one in held(feed.held_out) if everything[one] == 1}
    assert len(held_out) > 20 and not held_out & set(trained)


def test_a_split_needs_no_checkpoint_and_differs_from_file_to_file(paths):
    splits = held_out_blocks(paths, FeedState())
    assert held_out_blocks(paths[::-1], FeedState()) == splits[::-1]
    assert splits[0] != splits[1] != splits[2]


def test_a_larger_share_holds_only_for_files_that_are_new(paths):
    state = FeedState()
    (before,) = held_out_blocks(paths[:1], state, 0.1)
    old, new = held_out_blocks(paths[:2], state, 0.5)
    assert (old, [new]) == (before, held_out_blocks(paths[1:2], FeedState(), 0.5))


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_checkpoint_that_lists_no_files_keeps_its_split_wherever_a_new_file_goes(
    paths, tmp_path, place
):
    mixed = np.arange(1, 61, dtype=np.uint64) * np.uint64(0xD6E8FEB86659FD93)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    earlier = [np.flatnonzero(own).tolist() for own in np.split(mixed / 2.0**64 < 0.25, 2)]
    new = teacher_file(tmp_path / "new.hcpe3", [random_game(900 + n, 3) for n in range(30)])
    state, given = FeedState(blocks_read=6), [*paths[:place][:2], new, *paths[place:2]]
    found = held_out_blocks(given, state, earlier_positions=2 * RECORDS)
    assert found[:place] + found[place + 1 :] == earlier
    assert held_out_blocks(paths[1::-1], state) == earlier[::-1]


def test_an_epochs_size_is_what_is_trained_on_before_anything_comes_again(paths):
    settings = tiny_config(held_out=0.25).learner
    feed = FileFeed(TeacherData(paths), settings, FeedState(), Share(), seed=0)
    held_out = sum(map(len, held_out_blocks(paths, FeedState())))
    assert feed.epoch_samples() == 3 * RECORDS - 4 * held_out < 3 * RECORDS


def test_a_new_file_begins_an_epoch(paths):
    state = FeedState()
    drawn(paths[:1], 48, state)
    assert Counter(drawn(paths[1:2], RECORDS, state)[0]) == Counter(stored(paths[1]))
