"""CuPy against NumPy. Set KIFUMILL_TEST_GPU to a GPU's index, and run this file by itself."""

import os

import numpy as np
import pytest

from generator.evaluators.chainer import ChainerModel
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.weights import fold_norms
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import RECURRENT, encoded, leaves_with_history, rough_weights, start

GPU = os.environ.get("KIFUMILL_TEST_GPU")
needs_gpu = pytest.mark.skipif(GPU is None, reason="KIFUMILL_TEST_GPU is not set")


@needs_gpu
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_training_follows_the_cpu(cudnn, precision):
    minibatch, losses = encoded(random_game(0, 32)), []
    for gpu in (int(GPU), -1):
        settings = LearnerSettings(cudnn=cudnn, precision=precision)
        backend = start(rough_weights(RECURRENT), settings, gpu)
        steps = [backend.step(minibatch, 0.003)]
        backend.restore(backend.state())
        steps += [backend.step(minibatch, 0.003) for _ in range(5)]
        losses.append(backend.read_losses(steps))
    np.testing.assert_allclose(*losses, rtol=0.01)


@needs_gpu
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_evaluation_follows_the_cpu(cudnn, precision):
    model, answers = to_onnx(fold_norms(rough_weights(RECURRENT))), []
    for device in (ChainerDevice.open(int(GPU), cudnn, precision), ChainerDevice.open(-1)):
        leaves = leaves_with_history(32)
        ChainerModel(from_onnx(model), device).evaluate(leaves, 32)
        answers.append(np.append(leaves.logits, leaves.values))
    np.testing.assert_allclose(*answers, atol=0.02)


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(KifumillError, match="GPU"):
        ChainerDevice.open(999)
