"""`train --data`: teacher files as minibatches."""

import threading
from collections import Counter

import numpy as np
import pytest

from kifumill_core.replay import teacher_files
from kifumill_core.replay.teacher_files import open_teacher_file
from tests.games import random_game
from tests.learning import teacher_file, tiny_config
from trainer.learner.feeds import files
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
    file = open_teacher_file(path)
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
    monkeypatch.setattr(files, "_MIXER", np.uint64(0))
    found, feed = drawn([teacher_file(tmp_path / "a.psv", [random_game(0, 5)])], 24, held_out=0.5)
    assert (len(found), len(set(found)), len(feed.held_out)) == (24, 5, 0)
