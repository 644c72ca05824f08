"""Minibatches that do not fit, under a simulated limit on memory."""

import threading

import msgspec
import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import (
    TINY,
    encoded,
    limit_memory,
    needs_chainer,
    needs_torch,
    rough_weights,
    run_with_games,
    start,
    tiny_config,
)
from trainer.backends.splitting import SplittingBackend
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.running import run_learner

pytestmark = pytest.mark.parametrize(
    "backend",
    [pytest.param("chainer", marks=needs_chainer), pytest.param("torch", marks=needs_torch)],
)


def started(backend):
    return start(rough_weights(), LearnerSettings(backend=backend, batch_size=64, clip_norm=1e6))


@pytest.mark.slow
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_in_pieces_is_the_mean_of_theirs_and_failed_tries_leave_nothing(
    backend, in_backward, monkeypatch, caplog
):
    games, alone = [random_game(seed, 16) for seed in range(4)], []
    for game in games:
        each = started(backend)
        alone.append((each.read_losses([each.step(encoded(game), 0.01)])[0], each.state()))
    refused, split = limit_memory(monkeypatch, backend, 16, in_backward), started(backend)
    (losses,), state = split.read_losses([split.step(encoded(*games), 0.01)]), split.state()
    np.testing.assert_allclose(losses, sum(each for each, _ in alone), rtol=1e-5)
    assert state.step == 1
    for group, ends in (("moments", "/m"), ("weights", ("/mean", "/variance"))):
        for name, found in getattr(state, group).items():
            if name.endswith(ends):
                wanted = np.mean([getattr(each, group)[name] for _, each in alone], axis=0)
                np.testing.assert_allclose(found, wanted, atol=1e-6, err_msg=name)
    split.step(encoded(*games), 0.01)
    assert refused == [64, 32]
    assert caplog.text.count("split into") == caplog.text.count("split into 4 pieces") == 1


@pytest.mark.slow
def test_validation_in_pieces_gives_the_same_answers(backend, monkeypatch):
    weights, minibatches = rough_weights(), [encoded(random_game(0, n)) for n in (63, 5)]

    def results():
        answers = started(backend).answer(weights, minibatches)
        return [started(backend).measure(weights, minibatches), *sum(answers, ())]

    whole, refused = results(), limit_memory(monkeypatch, backend, 32)
    for found, wanted in zip(results(), whole, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    assert refused == [63, 63]


def test_when_the_smallest_piece_does_not_fit_the_state_is_whole_and_one_line_says_why(
    backend, monkeypatch
):
    training, minibatch = started(backend), encoded(random_game(0, 64))
    training.step(minibatch, 0.01)
    before, _ = training.state(), limit_memory(monkeypatch, backend, 15)
    with pytest.raises(KifumillError, match=r"^.* 1x8 .* 16 samples.* lower network\.blocks.*$"):
        training.step(minibatch, 0.01)
    np.testing.assert_equal(tuple(training.state()), tuple(before))


def test_another_error_is_not_taken_for_want_of_memory(backend):
    with pytest.raises((ValueError, IndexError, RuntimeError)) as raised:
        started(backend).step(encoded(random_game(0, 64))._replace(results=np.zeros(3)), 0.01)
    assert not isinstance(raised.value, KifumillError)


@pytest.mark.parametrize("growth", [[], [[1000, 1, 12]]])
def test_a_network_that_will_never_fit_is_refused_before_any_game(
    backend, growth, tmp_path, monkeypatch
):
    limit_memory(monkeypatch, backend, 0, fits=lambda channels: growth and channels == 8)
    network = msgspec.structs.replace(TINY, growth=growth)
    config = msgspec.structs.replace(tiny_config(backend=backend), network=network)
    stop = threading.Event()
    stop.set()  # or a learner without a trial would wait for ever
    with pytest.raises(KifumillError, match=f"out of memory with the 1x{12 if growth else 8} "):
        run_learner(run_with_games(tmp_path, []), config, -1, stop)


@pytest.mark.slow
@pytest.mark.usefixtures("few_health_samples")
def test_the_trial_step_leaves_no_trace_in_a_new_or_a_resumed_run(backend, tmp_path, monkeypatch):
    def learned(name):
        run = run_with_games(tmp_path / name)
        for _ in range(2):
            run_learner(run, tiny_config(backend=backend), -1, threading.Event(), steps=2)
        return tuple(load_checkpoint(run).state())

    tried, skipped = learned("tried"), []
    monkeypatch.setattr(SplittingBackend, "try_out", lambda _, __, each: skipped.append(each.rows))
    np.testing.assert_equal(tried, learned("untried"))
    assert skipped == [16, 16]
