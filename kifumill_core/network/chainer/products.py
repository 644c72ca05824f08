"""Batched matrix products that read an operand transposed, where it lies.

CuPy's `matmul` first copies any operand that is not contiguous. So on a GPU this calls the function
of cuBLAS that `matmul` ends in, and lets cuBLAS do the transposing.
"""

from typing import Any

import numpy as np

from kifumill_core.network.chainer.setup import import_chainer

_CUDA_FLOAT32, _DEFAULT_ALGORITHM = 0, -1  # cudaDataType_t, cublasGemmAlgo_t
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


def batched_product(left: Any, right: Any, out: Any) -> Any:
    """(batch, n, k) @ (batch, k, m), into `out`, which is contiguous.

    Each operand is contiguous too, or is the `swapaxes(1, 2)` of an array that is.
    """
    if isinstance(left, np.ndarray):
        return np.matmul(left, right, out=out)
    assert left.dtype == right.dtype == out.dtype == np.float32
    cuda = import_chainer().backends.cuda
    cuda.cublas.gemmStridedBatchedEx(cuda.Device().cublas_handle, *gemm_arguments(left, right, out))
    return out


def gemm_arguments(left: Any, right: Any, result: Any) -> tuple[int, ...]:
    """Those after the handle. cuBLAS reads by columns, so it is asked for right^T left^T."""
    (batch, rows, inner), columns = left.shape, right.shape[2]
    (turn_right, *first), (turn_left, *second), (_, *third) = map(_operand, (right, left, result))
    return (
        *(turn_right, turn_left, columns, rows, inner),
        *(_ONE.ctypes.data, *first, *second, _ZERO.ctypes.data, *third),
        *(batch, _CUDA_FLOAT32, _DEFAULT_ALGORITHM),
    )


def _operand(matrices: Any) -> tuple[int, ...]:
    """Whether it is transposed, its address, its type, and the strides of a line and a matrix."""
    _, rows, columns = matrices.shape
    turned = not matrices.flags.c_contiguous
    assert not turned or matrices.swapaxes(1, 2).flags.c_contiguous
    line = rows if turned else columns
    return int(turned), matrices.data.ptr, _CUDA_FLOAT32, line, rows * columns
