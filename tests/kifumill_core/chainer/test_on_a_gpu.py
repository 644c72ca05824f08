"""CuPy against NumPy. Set KIFUMILL_TEST_GPU to a GPU's index, and run this file by itself."""

import os

import numpy as np
import pytest

from generator.evaluators.chainer import ChainerModel
from kifumill_core.chainer.device import ChainerDevice
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.model.onnx_graph import to_onnx
from kifumill_core.model.weights import fold_norms
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import RECURRENT, encoded, leaves_with_history, rough_weights
from trainer.backends.chainer import Training

GPU = os.environ.get("KIFUMILL_TEST_GPU")
needs_gpu = pytest.mark.skipif(GPU is None, reason="KIFUMILL_TEST_GPU is not set")


@needs_gpu
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_training_follows_the_cpu(cudnn, precision):
    batch, settings = encoded(random_game(0, 32)), LearnerSettings()
    losses = []
    for device in (ChainerDevice.open(int(GPU), cudnn, precision), ChainerDevice.open(-1)):
        training = Training(rough_weights(RECURRENT), settings, device)
        before = training.step(batch, 0.003)
        resumed = Training(training.weights(), settings, device)
        resumed.restore(training.moments(), training.averaged_weights(), step=1)
        losses.append(
            resumed.read_losses([before, *(resumed.step(batch, 0.003) for _ in range(5))])
        )
    np.testing.assert_allclose(*losses, rtol=0.01)


@needs_gpu
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_evaluation_follows_the_cpu(cudnn, precision):
    model, answers = to_onnx(fold_norms(rough_weights(RECURRENT))), []
    for device in (ChainerDevice.open(int(GPU), cudnn, precision), ChainerDevice.open(-1)):
        leaves = leaves_with_history(32)
        ChainerModel(model, device).evaluate(leaves, 32)
        answers.append(np.append(leaves.logits, leaves.values))
    np.testing.assert_allclose(*answers, atol=0.02)


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(KifumillError, match="GPU"):
        ChainerDevice.open(999)
