"""Batch norm, a skip connection and ReLU as one node, for boards of (9, 9, batch, channels).

Each way, a GPU makes two passes over the board. The first leaves two sums for each column. They are
added over the batch in float64, so that a large mean does not swamp a small variance.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.columns import Array, blank, contiguous, twin_of
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.weights import NORM_DECAY, NORM_EPSILON

chainer = import_chainer()
FunctionNode: Any = chainer.FunctionNode

_GROUPS = 32
"""The batch is summed in this many groups first, since a thread for each channel is too few."""

# `sums` is (2, batch, channels), and `groups` (2, GROUPS, channels). `terms` holds each channel's
# mean, 1 / deviation, and gamma / deviation. `pulls` holds what the batch's variance and mean take
# from each square's gradient.
_kernel = twin_of(
    f"const int GROUPS = {_GROUPS};\n"
    f"const double PACE = {1 - NORM_DECAY}, EPSILON = {NORM_EPSILON};\n"
    """
KERNEL(moments, In board, double* sums) {
    THREAD
    float x[81], sum = 0, spread = 0;
    EACH(s, 81) x[s] = board[s * count + i];
    EACH(s, 81) sum += x[s];
    const float mean = sum / 81;
    EACH(s, 81) spread += (x[s] - mean) * (x[s] - mean);
    sums[i] = 81.0 * mean;
    sums[count + i] = 81.0 * mean * mean + spread;
}
KERNEL(fold, const double* __restrict__ sums, long long batch, double* groups) {
    THREAD
    const long long line = i / channels, first = line / GROUPS * batch * channels + i % channels;
    double sum = 0;
    _Pragma("unroll 8")
    for (long long sample = line % GROUPS; sample < batch; sample += GROUPS)
        sum += sums[first + sample * channels];
    groups[i] = sum;
}
#define TOTALS(a, b) double a = 0, b = 0; \\
    EACH(g, GROUPS) { a += groups[g * channels + i]; b += groups[(GROUPS + g) * channels + i]; }
KERNEL(statistics, const double* groups, long long size, In gamma, Out means, Out variances,
       Out terms) {
    THREAD TOTALS(sum, squares)
    const double mean = sum / size, excess = squares / size - mean * mean;
    const double variance = excess < 0 ? 0 : excess, inverse = 1 / sqrt(variance + EPSILON);
    means[i] += (mean - means[i]) * PACE;
    variances[i] += (variance * size / (size - 1) - variances[i]) * PACE;
    terms[i] = mean;
    terms[channels + i] = inverse;
    terms[2 * channels + i] = gamma[i] * inverse;
}
KERNEL(scale_relu, In board, In terms, In beta, In skip, Out output) {
    THREAD
    const long long c = i % channels;
    const float mean = terms ? terms[c] : 0.f, scale = terms ? terms[2 * channels + c] : 1.f;
    const float shift = beta[c];
    float x[81];
    EACH(s, 81) x[s] = (board[s * count + i] - mean) * scale + shift;
    if (skip) { EACH(s, 81) x[s] += skip[s * count + i]; }
    EACH(s, 81) output[s * count + i] = x[s] < 0 ? 0.f : x[s];  // a NaN stays one
}
KERNEL(pass_relu, In grad, In output, In board, In terms, Out passed, double* sums) {
    THREAD
    const float mean = terms[i % channels];
    float sum = 0, products = 0;
    _Pragma("unroll 1")
    for (long long first = i; first < 81 * count; first += 27 * count) {
        float g[27], y[27], x[27];
        EACH(s, 27) {
            const long long at = first + s * count;
            g[s] = grad[at], y[s] = output[at], x[s] = board[at];
        }
        EACH(s, 27) {
            const float kept = g[s] * (y[s] > 0 ? 1.f : 0.f);
            passed[first + s * count] = kept;
            sum += kept;
            products += kept * (x[s] - mean);
        }
    }
    sums[i] = sum;
    sums[count + i] = products;
}
KERNEL(channel_grads, const double* groups, long long size, In terms, Out gamma_grad,
       Out beta_grad, Out pulls) {
    THREAD TOTALS(sum, products)
    const double inverse = terms[channels + i];
    gamma_grad[i] = products * inverse;
    beta_grad[i] = sum;
    pulls[i] = products * inverse * inverse / size;
    pulls[channels + i] = sum / size;
}
KERNEL(board_grad, In passed, In board, In terms, In pulls, Out grad) {
    THREAD
    const long long c = i % channels;
    const float mean = terms[c], scale = terms[2 * channels + c];
    const float slope = pulls[c], offset = pulls[channels + c];
    float x[81];
    EACH(s, 81) x[s] = passed[s * count + i] - (board[s * count + i] - mean) * slope;
    EACH(s, 81) grad[s * count + i] = (x[s] - offset) * scale;
}
"""
)


@_kernel
def _moments(board: Array, sums: Array) -> None:
    wide = board.astype(np.float64)
    sums[:] = wide.sum(axis=(0, 1)), np.square(wide).sum(axis=(0, 1))


@_kernel
def _fold(sums: Array, batch: int, groups: Array) -> None:
    for group in range(_GROUPS):
        groups[:, group] = sums[:, group:batch:_GROUPS].sum(axis=1)


@_kernel
def _statistics(
    groups: Array, size: int, gamma: Array, means: Array, variances: Array, terms: Array
) -> None:
    mean, square = groups.sum(axis=1) / size
    variance = np.maximum(square - mean**2, 0)
    means += (mean - means) * (1 - NORM_DECAY)
    variances += (variance * size / (size - 1) - variances) * (1 - NORM_DECAY)
    inverse = (variance + NORM_EPSILON) ** -0.5
    terms[:] = mean, inverse, gamma * inverse


@_kernel
def _scale_relu(board: Array, terms: Array, beta: Array, skip: Array, output: Array) -> None:
    shifted = (board if terms is None else (board - terms[0]) * terms[2]) + beta
    np.maximum(shifted if skip is None else shifted + skip, 0, out=output)


@_kernel
def _pass_relu(
    grad: Array, output: Array, board: Array, terms: Array, passed: Array, sums: Array
) -> None:
    np.multiply(grad, output > 0, out=passed)
    sums[:] = passed.sum(axis=(0, 1)), (passed * (board - terms[0])).sum(axis=(0, 1))


@_kernel
def _channel_grads(
    groups: Array, size: int, terms: Array, gamma_grad: Array, beta_grad: Array, pulls: Array
) -> None:
    total, products = groups.sum(axis=1)
    gamma_grad[:], beta_grad[:] = products * terms[1], total
    pulls[:] = products * terms[1] ** 2 / size, total / size


@_kernel
def _board_grad(passed: Array, board: Array, terms: Array, pulls: Array, grad: Array) -> None:
    grad[:] = (passed - (board - terms[0]) * pulls[0] - pulls[1]) * terms[2]


def _grouped(sums: Array) -> Array:
    _, batch, channels = sums.shape
    groups = blank(sums, (2, _GROUPS, channels))
    _fold(groups.size, channels, sums, batch, groups)
    return groups


def _relu(board: Array, terms: Array | None, shift: Array, skip: Array | None) -> Array:
    output, skip = blank(board, board.shape), None if skip is None else contiguous(skip)
    _scale_relu(board.size // 81, board.shape[3], board, terms, shift, skip, output)
    return output


def shift_relu(board: Array, bias: Array, skip: Array | None) -> Array:
    """relu(board + bias + skip)."""
    return _relu(contiguous(board), None, bias, skip)


class NormRelu(FunctionNode):
    """Takes (board, gamma, beta) or (board, gamma, beta, skip). Updates the running statistics."""

    def __init__(self, running_mean: Array, running_variance: Array) -> None:
        self.running = running_mean, running_variance

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        board, gamma, beta, *skip = inputs
        self.board = board = contiguous(board)
        batch, channels = board.shape[2:]
        sums = blank(board, (2, batch, channels), np.float64)
        self.terms = terms = blank(board, (3, channels))
        _moments(batch * channels, channels, board, sums)
        _statistics(channels, channels, _grouped(sums), 81 * batch, gamma, *self.running, terms)
        self.output = _relu(board, terms, beta, skip[0] if skip else None)
        return (self.output,)

    def backward(self, wanted: tuple[int, ...], output_grads: tuple[Any]) -> list[Any]:
        board, terms, grad = self.board, self.terms, contiguous(output_grads[0].array)
        batch, channels = board.shape[2:]
        passed, board_grad = blank(board, board.shape), blank(board, board.shape)
        sums, pulls = blank(board, (2, batch, channels), np.float64), blank(board, (2, channels))
        by_channel = blank(board, (channels,)), blank(board, (channels,))
        _pass_relu(batch * channels, channels, grad, self.output, board, terms, passed, sums)
        _channel_grads(channels, channels, _grouped(sums), 81 * batch, terms, *by_channel, pulls)
        _board_grad(batch * channels, channels, passed, board, terms, pulls, board_grad)
        grads = (board_grad, *by_channel, passed)
        return [chainer.Variable(grads[index]) for index in wanted]
