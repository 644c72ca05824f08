"""The product of two small sparse matrices and a very wide dense one.

Winograd's transforms have this shape. A GPU does best with one dense product. On a CPU a kernel
does both steps on a few columns at a time, within the cache, in a third of the time of BLAS.
"""

from typing import Any

import numpy as np

from kifumill_core.jit import kernel, routine

_TERMS = 6
"""The most entries in a row of either matrix."""
_COLUMNS = 256


@routine
def _mix_rows(terms: Any, source: Any, read_at: int, target: Any, write_at: int, n: int) -> None:
    rows, weights = terms
    for row in range(len(rows)):
        r, w, out = rows[row], weights[row], target[row, write_at:]
        a, b, c = source[r[0], read_at:], source[r[1], read_at:], source[r[2], read_at:]
        d, e, f = source[r[3], read_at:], source[r[4], read_at:], source[r[5], read_at:]
        wa, wb, wc, wd, we, wf = w[0], w[1], w[2], w[3], w[4], w[5]
        if we == 0:
            for i in range(n):
                out[i] = (wa * a[i] + wb * b[i]) + (wc * c[i] + wd * d[i])
        else:
            for i in range(n):
                out[i] = (wa * a[i] + wb * b[i]) + (wc * c[i] + wd * d[i]) + (we * e[i] + wf * f[i])


@kernel
def _apply(first: Any, second: Any, source: Any, middle: Any, target: Any) -> None:
    for start in range(0, source.shape[1], _COLUMNS):
        n = min(_COLUMNS, source.shape[1] - start)
        _mix_rows(first, source, start, middle, 0, n)
        _mix_rows(second, middle, 0, target, start, n)


def _terms(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's entries, then zeros that point at its first entry's column."""
    if np.count_nonzero(matrix, axis=1).max() > _TERMS:
        raise ValueError(f"a row has over {_TERMS} entries")
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :_TERMS]
    weights = np.take_along_axis(matrix, columns, axis=1).astype(np.float32, order="C")
    return np.ascontiguousarray(np.where(weights == 0, columns[:, :1], columns)), weights


class SparseProduct:
    """second @ first, to be applied to matrices of (first's columns, any width)."""

    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        self._factors = first, second
        self._terms = _terms(first), _terms(second)
        self.dense = second @ first

    def transposed(self) -> "SparseProduct":
        first, second = self._factors
        return SparseProduct(second.T, first.T)

    def apply(self, source: np.ndarray) -> np.ndarray:
        """For float32 on the CPU."""
        source = np.ascontiguousarray(source, np.float32).reshape(self.dense.shape[1], -1)
        middle = np.empty((len(self._factors[0]), _COLUMNS), np.float32)
        target = np.empty((len(self.dense), source.shape[1]), np.float32)
        _apply(*self._terms, source, middle, target)
        return target


def compile_kernels() -> None:
    """Put this module's kernels in the cache."""
    SparseProduct(np.eye(_TERMS), np.eye(_TERMS)).apply(np.zeros(_TERMS, np.float32))
