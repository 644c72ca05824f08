"""Muon against its definition. `test_torch.py` holds PyTorch's steps to Chainer's."""

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings
from tests.games import random_game
from tests.learning import ATTENTION, encoded, needs_chainer, rough_weights, start
from trainer.backends.muon import muon_groups, orthogonalised
from trainer.backends.protocol import State


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 144, 16)])
def test_singular_values_come_near_one_and_the_vectors_stay(shape):
    matrices = np.random.default_rng(0).standard_normal(shape) * [[[1e-5]], [[1]], [[1e3]]]
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    core = left.swapaxes(1, 2) @ orthogonalised(matrices) @ right.swapaxes(1, 2)
    values = core.diagonal(axis1=1, axis2=2)
    assert 0.65 < values.min() < values.max() < 1.25
    np.testing.assert_allclose(core, values[:, :, None] * np.eye(16), atol=1e-9)


def test_a_matrix_with_no_gradient_takes_no_step():
    assert not orthogonalised(np.zeros((1, 4, 8), np.float32)).any()


def test_only_the_blocks_of_our_attention_network_have_it():
    state = State.first(rough_weights(ATTENTION))
    names = {name for group in muon_groups(state) for name in group}
    assert names == {f"block{n}{part}/W" for n in (0, 1) for part in ("parts", "mix", "a", "b")}
    assert muon_groups(state._replace(graph=b"another program's")) == []
    assert muon_groups(State.first(rough_weights())) == []


@needs_chainer
def test_the_first_step_is_the_orthogonal_gradient_at_adams_size():
    weights, rate = rough_weights(ATTENTION), 0.01
    learner = start(weights, LearnerSettings(weight_decay=0.5))
    learner.step(encoded(random_game(0, 12)), rate)
    state = learner.state()
    gradient = state.moments["block1a/W/m"].reshape(1, -1, ATTENTION.channels)
    step = (1 - rate * 0.5) * weights["block1a/W"] - state.weights["block1a/W"]
    wanted = rate * 0.2 * gradient.shape[1] ** 0.5 * orthogonalised(gradient)
    np.testing.assert_allclose(step.ravel(), wanted.ravel(), atol=1e-6)
