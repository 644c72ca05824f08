"""PyTorch against Chainer."""

import threading

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_weights
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import (
    ATTENTION,
    RECURRENT,
    encoded,
    moves_only,
    needs_chainer,
    needs_torch,
    rough_weights,
    run_with_games,
    start,
    tiny_config,
)
from trainer.backends.schedule import learning_rate
from trainer.learner.running import run_learner

pytestmark = [needs_chainer, needs_torch, pytest.mark.usefixtures("few_health_samples")]
CHAINER, TORCH = LearnerSettings(), LearnerSettings(backend="torch")


@pytest.fixture(scope="module")
def minibatches():
    """Of 64 samples, some of them with no value target."""
    return [encoded(random_game(n, 56), moves_only(random_game(50 + n, 8))) for n in range(20)]


def mean_losses(backend, minibatches, first_step=0):
    steps = enumerate(minibatches, first_step)
    sums = backend.read_losses([backend.step(each, learning_rate(CHAINER, n)) for n, each in steps])
    return np.array([each[:, 0] / each[:, 1] for each in sums])


@pytest.mark.parametrize(
    "network", [NetworkSettings(), RECURRENT, pytest.param(ATTENTION, marks=pytest.mark.slow)]
)
def test_the_losses_are_chainers_over_20_steps(minibatches, network):
    weights = random_weights(network, 0)
    chainer, torch = start(weights, CHAINER), start(weights, TORCH)
    wanted, found = mean_losses(chainer, minibatches), mean_losses(torch, minibatches)
    np.testing.assert_allclose(found[:4], wanted[:4], atol=1e-4, rtol=0)
    # Rounding grows with each step, and by the last it is 0.0003 to 0.002 according to the seed.
    np.testing.assert_allclose(found, wanted, atol=3e-3, rtol=0)
    np.testing.assert_allclose(
        *(each.measure(each.state().averages, minibatches[:2]) for each in (torch, chainer)), 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(CHAINER, TORCH), (TORCH, CHAINER)])
def test_either_goes_on_from_the_others_state(minibatches, first, second):
    original, other = start(rough_weights(RECURRENT), first), start(rough_weights(), second)
    mean_losses(original, minibatches[:12])
    other.restore(original.state())
    np.testing.assert_equal(tuple(other.state()), tuple(original.state()))
    wanted, found = (mean_losses(each, minibatches[12:16], 12) for each in (original, other))
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    for name, array in original.state().averages.items():
        np.testing.assert_allclose(other.state().averages[name], array, atol=6e-4, err_msg=name)


@pytest.mark.slow
def test_a_run_may_change_its_back_end_at_every_start(tmp_path):
    run = run_with_games(tmp_path)
    for starts, (backend, name) in enumerate([("torch", "PyTorch"), ("chainer", "Chainer")] * 2, 1):
        run_learner(run, tiny_config(backend=backend), -1, threading.Event(), steps=5)
        report = read_learner_report(run)
        assert (report.step, report.divergences) == (5 * starts, 0) and name in report.device
    assert run.generations() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("network", [RECURRENT, pytest.param(ATTENTION, marks=pytest.mark.slow)])
def test_bf16_stays_near_fp32_and_keeps_its_weights_in_fp32(minibatches, network):
    weights = rough_weights(network)
    halved = start(weights, LearnerSettings(backend="torch", precision="bf16"))
    wanted, found = (mean_losses(each, minibatches[:3]) for each in (start(weights, TORCH), halved))
    assert 1e-5 < abs(found - wanted).max() < 0.03
    assert {array.dtype for array in halved.state().weights.values()} == {np.dtype(np.float32)}


def test_chainer_refuses_bf16_with_the_fix():
    with pytest.raises(KifumillError, match='needs backend = "torch"'):
        load_config(None, ["learner.precision=bf16", "learner.backend=chainer"])
