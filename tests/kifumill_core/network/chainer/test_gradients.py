"""Our own Chainer functions, against finite differences and against Chainer's."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.products import gemm_arguments
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.weights import NORM_DECAY
from tests.games import random_game
from tests.learning import RECURRENT, encoded, needs_chainer, rough_weights

pytestmark = needs_chainer


def gradients(function, inputs, output_grad):
    variables = [import_chainer().Variable(array) for array in inputs]
    output = function(*variables)
    output.grad = output_grad
    output.backward()
    return output.array, [variable.grad for variable in variables]


def assert_matches_finite_differences(function, shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape) for shape in shapes]
    output_grad = rng.standard_normal(function(*inputs).shape)
    for index, grad in enumerate(gradients(function, inputs, output_grad)[1]):
        for _ in range(3):
            nudge = 1e-7 * rng.standard_normal(shapes[index])
            above, below = (
                function(*inputs[:index], inputs[index] + step, *inputs[index + 1 :]).array
                for step in (nudge, -nudge)
            )
            measured = ((above - below) * output_grad).sum() / 2
            assert (grad * nudge).sum() == pytest.approx(measured, rel=1e-5)


def test_winograd_gradients_match_finite_differences():
    assert_matches_finite_differences(ChainerDevice().layers.convolve, [(9, 9, 2, 3), (3, 3, 3, 4)])


def test_a_convolution_keeps_no_tiles_for_backward():
    convolve, board = ChainerDevice().layers.convolve, np.ones((9, 9, 64, 8), np.float32)
    inputs = [import_chainer().Variable(each) for each in (board, np.ones((3, 3, 8, 8), "f"))]
    convolve(*inputs)
    tracemalloc.start()
    output = convolve(*inputs)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert output.array.nbytes <= kept < 1.2 * output.array.nbytes


@pytest.mark.parametrize("turned", [(False, False), (True, False), (False, True), (True, True)])
def test_cublas_is_asked_for_the_product_of_operands_as_they_lie(turned):
    rng, memory = np.random.default_rng(0), []

    def operand(shape, turn):
        array = rng.random((3, *shape[:: -1 if turn else 1]), np.float32)
        memory.append(array.ravel())
        return array.swapaxes(1, 2) if turn else array

    def on_a_gpu(array, address):
        parts = {name: getattr(array, name) for name in ("shape", "flags", "swapaxes")}
        return SimpleNamespace(data=SimpleNamespace(ptr=address), **parts)

    def by_columns(address, _, line, stride, turn, *shape):
        """Element (i, j) of a matrix is at i + j * line, before cuBLAS transposes it."""
        steps = (stride, line, 1) if turn else (stride, 1, line)
        return np.lib.stride_tricks.as_strided(
            memory[address], (batch, *shape), np.array(steps) * 4
        )

    left, right, result = map(operand, [(4, 5), (5, 7), (4, 7)], [*turned, False])
    call = gemm_arguments(*map(on_a_gpu, (left, right, result), range(3)))
    (turn_a, turn_b, m, n, k), batch = call[:5], call[19]
    product = by_columns(*call[6:10], turn_a, m, k) @ by_columns(*call[10:14], turn_b, k, n)
    by_columns(*call[15:19], False, m, n)[:] = product
    np.testing.assert_allclose(result, left @ right, rtol=1e-6)


@pytest.mark.parametrize("skips", [0, 1])
def test_fused_norm_gradients_match_finite_differences(skips):
    def norm(board, gamma, beta, skip=None):
        return ChainerDevice().layers.norm_relu(board, [gamma, beta, np.zeros(3), np.ones(3)], skip)

    board = (9, 9, 2, 3)
    assert_matches_finite_differences(norm, [board, (3,), (3,), *[board] * skips])


def direct_convolution(board, kernel):
    """Chainer's own, on boards of (batch, 9, 9, channels)."""
    planes, taps = board.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
    return import_chainer().functions.convolution_2d(planes, taps, pad=1).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs"), [(1, 1, 1), (3, 5, 7), (6, 32, 32), (9, 62, 48), (4, 192, 192)]
)
def test_the_compiled_convolution_and_its_gradients_match_chainers_own(batch, inputs, outputs):
    rng = np.random.default_rng(1)
    shapes = (batch, 9, 9, inputs), (3, 3, inputs, outputs), (batch, 9, 9, outputs)
    doubles = [rng.standard_normal(shape) for shape in shapes]
    singles = [array.astype(np.float32) for array in doubles]
    expected, expected_grads = gradients(direct_convolution, doubles[:2], doubles[2])
    found, grads = gradients(ChainerDevice.open(-1).layers.convolve, singles[:2], singles[2])
    for ours, reference in zip([found, *grads], [expected, *expected_grads], strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, reference, atol=3e-5 * abs(reference).max())


def test_the_compiled_norm_keeps_a_small_variance_about_a_large_mean():
    boards = (1000 + np.random.default_rng(0).standard_normal((8, 9, 9, 3))).astype(np.float32)
    norm = [np.full(3, start, np.float32) for start in (1, 0, 0, 0)]
    ChainerDevice.open(-1).layers.norm_relu(boards, norm, None)
    expected = boards.astype(np.float64).var((0, 1, 2), ddof=1)
    np.testing.assert_allclose(norm[3], (1 - NORM_DECAY) * expected, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("settings", [RECURRENT, NetworkSettings()])
def test_the_winograd_network_trains_as_the_one_built_of_chainers_own_layers(settings, compiled):
    weights = rough_weights(settings)
    features = encoded(random_game(1, 60)).features[::10]
    direction = np.random.default_rng(0).standard_normal((len(features), 2187), np.float32)
    found = []
    for device in (ChainerDevice(compiled=compiled), ChainerDevice(cudnn=True)):
        network = ResNet(weights, device)
        policy, value, soft, material = network(features).values()
        total = import_chainer().functions.sum
        (total((policy + soft) * direction) + total(value) + total(material)).backward()
        grads = {f"grad {name}": tensor.grad for name, tensor in network.parameters().items()}
        found.append({"policy": policy.array, "value": value.array, **grads, **network.weights()})
    ours, chainers = found
    assert not np.allclose(ours["stem/mean"], weights["stem/mean"])
    for name, expected in chainers.items():
        assert abs(expected).max() > 0, name
        tolerance = 2e-4 * abs(expected).max()
        np.testing.assert_allclose(ours[name], expected, atol=tolerance, err_msg=name)
