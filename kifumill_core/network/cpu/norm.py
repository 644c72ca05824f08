"""The passes of a batch norm with its skip connection and ReLU, each made once over the boards.

Every array is flat. `terms` and `sums` have a row of 9 x channels for each quantity, so that the
loops are long enough to vectorise whatever the number of channels.
"""

import numpy as np

from kifumill_core.jit import kernel
from kifumill_core.network.cpu.arrays import Floats


@kernel
def add_moments(boards: Floats, origin: Floats, sums: Floats) -> None:
    """Of the boards less `origin`, which lies near their mean: the items, and their squares."""
    width, firsts, seconds = len(origin), sums[0], sums[1]
    for start in range(0, len(boards), width):
        items = boards[start:]
        for i in range(width):
            item = items[i] - origin[i]
            firsts[i] += item
            seconds[i] += item * item


@kernel
def scale_relu(boards: Floats, terms: Floats, skip: Floats, result: Floats) -> None:
    """relu(boards * scale + shift + skip), where `skip` may be empty. NaN stays NaN."""
    width, scale, shift, zero = terms.shape[1], terms[0], terms[1], np.float32(0)
    for start in range(0, len(boards), width):
        items, skipped, out = boards[start:], skip[start:], result[start:]
        if len(skip):
            for i in range(width):
                item = items[i] * scale[i] + shift[i] + skipped[i]
                out[i] = zero if item < 0 else item
        else:
            for i in range(width):
                item = items[i] * scale[i] + shift[i]
                out[i] = zero if item < 0 else item


@kernel
def pass_relu(
    grads: Floats, result: Floats, boards: Floats, mean: Floats, passed: Floats, sums: Floats
) -> None:
    """The gradient before the ReLU. Adds up that, and its product with the centred boards."""
    width, firsts, seconds, zero = len(mean), sums[0], sums[1], np.float32(0)
    for start in range(0, len(boards), width):
        given, out, items, kept = grads[start:], result[start:], boards[start:], passed[start:]
        for i in range(width):
            grad = given[i]
            kept[i] = grad if out[i] > 0 else zero
        for i in range(width):
            firsts[i] += kept[i]
            seconds[i] += kept[i] * (items[i] - mean[i])


@kernel
def mix_gradient(passed: Floats, boards: Floats, terms: Floats, grads: Floats) -> None:
    """passed * scale + boards * slope + offset."""
    width, scale, slope, offset = terms.shape[1], terms[0], terms[1], terms[2]
    for start in range(0, len(boards), width):
        kept, items, out = passed[start:], boards[start:], grads[start:]
        for i in range(width):
            out[i] = kept[i] * scale[i] + items[i] * slope[i] + offset[i]
