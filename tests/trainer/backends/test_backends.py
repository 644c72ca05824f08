"""The loss, its targets and the optimiser."""

import dataclasses

import msgspec
import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import NO_LEAD
from kifumill_core.network.initial import random_weights
from tests import learning
from tests.games import random_game
from tests.learning import TINY, encoded, moves_only, needs_chainer, needs_torch, rough_weights
from trainer.backends.schedule import learning_rate

SETTINGS = LearnerSettings()


@pytest.fixture(
    params=[pytest.param("chainer", marks=needs_chainer), pytest.param("torch", marks=needs_torch)]
)
def start(request):
    return lambda weights, settings: learning.start(
        weights, msgspec.structs.replace(settings, backend=request.param)
    )


def test_the_value_target_mixes_what_there_is():
    minibatch = encoded(random_game(0, 4))._replace(
        results=np.float32([1, 1, np.nan, np.nan]), search_values=np.float32([0.2, np.nan] * 2)
    )
    np.testing.assert_allclose(minibatch.value_targets(0.25), [0.8, 1, 0.2, np.nan])


def test_the_rate_warms_up_then_halves_down_to_its_floor():
    settings = LearnerSettings(learning_rate=1, warmup_steps=4, halving_steps=10, rate_floor=0.1)
    rates = [learning_rate(settings, step) for step in (0, 1, 3, 4, 14, 24, 10**12)]
    assert rates == pytest.approx([0.25, 0.5, 1, 1, 0.5, 0.25, 0.1])
    assert learning_rate(LearnerSettings(learning_rate=1, warmup_steps=0), 0) == 1


def test_an_indifferent_network_pays_the_log_of_the_number_of_legal_moves(start):
    weights, minibatch = random_weights(TINY, 0), encoded(random_game(0, 20))
    for layer in ("policy", "outcome", "soft", "material"):
        weights[f"{layer}/W"][:] = 0
    policy, leads = [np.log(minibatch.legal().sum(axis=1)).sum(), 20], 2 * (19 + 13)
    expected = [policy, [20 * np.log(2), 20], policy, [leads * np.log(2), leads]]
    np.testing.assert_allclose(
        start(weights, SETTINGS).measure(weights, [minibatch]), expected, rtol=1e-5
    )


def test_records_with_only_a_move_teach_that_move_and_leave_the_outcome_alone(start):
    settings, weights = LearnerSettings(weight_decay=0), random_weights(TINY, 0)
    training, minibatch = (
        start(weights, settings),
        encoded(moves_only(random_game(0, 8))),
    )
    losses = [training.step(minibatch, 0.03) for _ in range(40)]
    assert losses[-1][0, 0] < 0.2 * losses[0][0, 0]
    assert losses[-1][1].tolist() == [0, 0]
    np.testing.assert_array_equal(training.state().weights["outcome/W"], weights["outcome/W"])


def test_a_position_without_a_move_teaches_only_the_value(start):
    settings, weights = LearnerSettings(weight_decay=0), random_weights(TINY, 0)
    position = dataclasses.replace(
        moves_only(random_game(0, 1)),
        move_codes=np.zeros(1, np.uint16),
        search_values=np.float32([0.9]),
    )
    training, others = start(weights, settings), random_game(1, 5)
    mixed = training.measure(weights, [encoded(position, others, position)])
    np.testing.assert_allclose(mixed[0], training.measure(weights, [encoded(others)])[0], rtol=1e-5)
    assert mixed[:, 1].tolist() == [5, 7, 5, 8]
    losses = [training.step(encoded(position, position), 0.01) for _ in range(20)]
    assert losses[-1][0].tolist() == [0, 0] and losses[-1][1, 0] < 0.8 * losses[0][1, 0]
    np.testing.assert_array_equal(training.state().weights["policy/W"], weights["policy/W"])


def test_the_value_head_learns_who_wins(start):
    game = dataclasses.replace(random_game(0, 8), ending="resign", winner="white")
    settings = LearnerSettings(search_value_share=0)
    training = start(random_weights(TINY, 0), settings)
    losses = [training.step(encoded(game), 0.01)[1] for _ in range(30)]
    assert losses[-1][0] < 0.1 * losses[0][0]


def test_gradients_are_clipped(start):
    def first_gradient_norm(clip_norm):
        training = start(rough_weights(), LearnerSettings(clip_norm=clip_norm))
        training.step(encoded(random_game(0, 8)), 0.01)
        means = [array for name, array in training.state().moments.items() if name.endswith("/m")]
        return 10 * np.sqrt(sum((array**2).sum() for array in means))  # Adam keeps a tenth

    assert first_gradient_norm(1e6) > 0.1
    assert first_gradient_norm(0.01) == pytest.approx(0.01, rel=1e-3)


def test_only_matrices_decay(start):
    weights, minibatch = rough_weights(), encoded(moves_only(random_game(0, 8)))
    minibatch.leads[:] = NO_LEAD
    training = start(weights, LearnerSettings(weight_decay=0.5))
    training.step(minibatch, 0.1)  # with no target, decay is all that moves the value head
    np.testing.assert_allclose(
        training.state().weights["hidden/W"], 0.95 * weights["hidden/W"], 1e-6
    )
    np.testing.assert_array_equal(training.state().weights["hidden/b"], weights["hidden/b"])


@pytest.mark.slow
@pytest.mark.parametrize(("average_steps", "share"), [(0, 1), (2, 1 / 2), (1000, 1 / 4)])
def test_the_average_follows_the_weights_and_spans_little_of_a_short_run(
    start, average_steps, share
):
    training = start(rough_weights(), LearnerSettings(average_steps=average_steps))
    minibatch = encoded(random_game(0, 2))
    for _ in range(40):
        before = training.state().averages
        training.step(minibatch, 0.01)
    after = training.state().averages
    for name, array in training.state().weights.items():
        expected = before[name] + share * (array - before[name])
        np.testing.assert_allclose(after[name], expected, rtol=1e-5, atol=1e-6)


def test_restored_training_goes_on_as_if_never_stopped(start):
    minibatch = encoded(random_game(0, 8))
    original = start(rough_weights(), SETTINGS)
    for _ in range(15):
        original.step(minibatch, 0.01)
    restored = start(rough_weights(seed=1), SETTINGS)
    restored.restore(original.state())
    for training in (original, restored):
        training.step(minibatch, 0.01)
    np.testing.assert_equal(restored.state().weights, original.state().weights)
    np.testing.assert_equal(restored.state().averages, original.state().averages)
