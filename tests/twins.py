"""Each CUDA kernel of the Chainer layers against its twin, on the operands of a real pass."""

from unittest import mock

import numpy as np

SIZES = [(1, 1, 1), (35, 5, 7), (3, 62, 48)]
"""(batch, in, out). They leave a block of threads, and a group of the batch, part full."""
KERNELS = 12


def one_pass(batch, inputs, outputs):
    """Forward and back through each kind of side and skip, and the same for inference."""
    from kifumill_core.network.chainer.layers import WinogradLayers, chainer

    rng, layers = np.random.default_rng(0), WinogradLayers()

    def random(*shape):
        return chainer.Variable(rng.standard_normal(shape, np.float32))

    def norm(board, skip):
        running = np.ones(outputs, np.float32), np.ones(outputs, np.float32)
        return layers.norm_relu(board, [random(outputs), random(outputs), *running], skip)

    board, side = random(9, 9, batch, inputs), (random(4, outputs), random(batch, 4))
    stem = norm(layers.convolve_with_side(board, random(3, 3, inputs, outputs), *side), None)
    kernel, pool = random(3, 3, outputs, outputs), random(outputs, outputs)
    block = norm(layers.convolve_with_side(stem, kernel, pool, None), stem)
    block.grad = random(*block.shape).array
    block.backward()
    for skip in (None, stem):
        folded = layers.convolve_folded(stem, layers.prepare_kernel(kernel.array))
        layers.relu_folded(folded, random(outputs).array, skip)


def assert_kernels_match_twins(launch, size):
    """`launch(kernel, count, channels, operands)` runs the CUDA source on NumPy's operands."""
    from kifumill_core.network.chainer.columns import Kernel

    seen = set()

    def both(kernel, count, channels, *operands):
        theirs = [each.copy() if isinstance(each, np.ndarray) else each for each in operands]
        kernel.twin(*operands)
        launch(kernel, count, channels, theirs)
        seen.add(kernel.name)
        for found, expected in zip(theirs, operands, strict=True):
            if isinstance(expected, np.ndarray):
                assert expected.flags.c_contiguous and np.isfinite(expected).all(), kernel.name
                tolerance = 2e-5 * max(abs(expected).max(), 1)  # some sums cancel to 0
                np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=kernel.name)

    with mock.patch.object(Kernel, "__call__", both):
        one_pass(*size)
    assert len(seen) == KERNELS


def on_a_gpu(cupy):
    """A `launch` for CuPy's current device."""
    from kifumill_core.network.chainer.columns import Kernel

    call = Kernel.__call__

    def launch(kernel, count, channels, operands):
        sent = [cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in operands]
        call(kernel, count, channels, *sent)
        for there, here in zip(sent, operands, strict=True):
            if isinstance(here, np.ndarray):
                here[...] = there.get()

    return launch
