"""Puts the learner's kernels in the cache, without Chainer."""

import numpy as np

from kifumill_core.network.cpu import convolution, norm, stem
from kifumill_core.shogi.leaves import BOARD_PLANES, new_leaves


def compile_kernels() -> None:
    """Use each kernel once."""
    features, taps = new_leaves(1).features, np.zeros((3, 3, BOARD_PLANES, 1), np.float32)
    boards = stem.convolve_bits(features, taps)
    stem.filter_gradient(features, boards)
    convolution.convolve(boards, convolution.kernel_panels(taps[:, :, :1]), 1)
    convolution.kernel_gradient(boards, boards)
    row, rows = np.zeros(9, np.float32), np.zeros((3, 9), np.float32)
    norm.add_moments(row, row, rows)
    norm.scale_relu(row, rows, row, row)
    norm.pass_relu(row, row, row, row, row, rows)
    norm.mix_gradient(row, row, rows, row)
