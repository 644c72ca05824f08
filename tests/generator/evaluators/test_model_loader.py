import queue
import time

import pytest

from generator.evaluators.model_loader import ModelLoader


def wait_for_model(loader):
    deadline = time.monotonic() + 60
    while (loaded := loader.take()) is None:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return loaded


def test_a_slow_load_blocks_nothing_and_only_the_newest_model_follows_it():
    turns = queue.Queue()
    loader = ModelLoader(lambda model: turns.get() + model)
    for generation, model in enumerate([b"a", b"b", b"c"]):
        loader.offer(model, generation)
    assert loader.take() is None
    turns.put(b"1")
    turns.put(b"2")
    assert [wait_for_model(loader), wait_for_model(loader)] == [(b"1a", 0), (b"2c", 2)]


def test_a_later_model_that_fails_is_skipped(caplog):
    loader = ModelLoader(int)
    loader.offer(b"10", 0)
    assert wait_for_model(loader) == (10, 0)
    loader.offer(b"broken", 1)
    loader.offer(b"30", 2)
    assert wait_for_model(loader) == (30, 2)
    assert "model 1 did not load" in caplog.text


def test_a_first_model_that_fails_is_an_error():
    loader = ModelLoader(int)
    loader.offer(b"broken", 0)
    with pytest.raises(ValueError, match="broken"):
        wait_for_model(loader)
