"""Where Chainer computes: compiled kernels on the CPU, or CuPy with or without cuDNN.

Importing this module does not import Chainer, because CUDA's libraries must be loaded first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.system.allocator import reuse_freed_memory
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

if TYPE_CHECKING:
    from kifumill_core.network.chainer.layers import Layers

Precision = Literal["fp32", "tf32", "fp16"]

_CUBLAS_DEFAULT_MATH, _CUBLAS_TF32_MATH = 0, 3  # cublasMath_t; CuPy has no name for the second
_FIRST_TF32_CAPABILITY = 80


@dataclass(frozen=True)
class ChainerDevice:
    """Where Chainer computes, and with which layers and precision."""

    gpu: int = -1
    cudnn: bool = False
    """Use Chainer's own layers, which call cuDNN, and not Winograd. They are slow on a CPU."""
    precision: Precision = "fp32"
    compiled: bool = False
    """Use the CPU's kernels. Without them, NumPy takes the steps that a GPU would."""

    @classmethod
    def open(cls, gpu: int, cudnn: bool = True, precision: Precision = "fp32") -> Self:
        """The nearest to what is asked that the device offers. An unusable GPU is an error."""
        if gpu < 0:
            import_chainer()
            reuse_freed_memory()
            return cls(compiled=True)
        from kifumill_core.system.cuda import prepare_gpu

        prepare_gpu(gpu)
        cuda = import_chainer().backends.cuda
        try:
            cuda.check_cuda_available()
            capability = int(_select(gpu).compute_capability)
            float(cuda.cupy.ones(2).sum())  # compiles and runs a kernel
        except Exception as error:  # CuPy's errors share no base class
            raise KifumillError(
                f"CuPy cannot use GPU {gpu} ({one_line(error)}): run `kifumill doctor`"
            ) from None
        cudnn = cudnn and cuda.cudnn_enabled
        if precision == "fp16" and not cudnn:
            precision = "tf32"  # CuPy 13 widens fp16 to fp32 for batched products
        if precision == "tf32" and capability < _FIRST_TF32_CAPABILITY:
            precision = "fp32"
        return cls(gpu, cudnn, precision)

    @property
    def description(self) -> str:
        device = "the CPU" if self.gpu < 0 else f"GPU {self.gpu}"
        return f"Chainer on {device}, {'cuDNN' if self.cudnn else 'Winograd'}, {self.precision}"

    @property
    def xp(self) -> Any:
        """`numpy` or `cupy`."""
        return np if self.gpu < 0 else import_chainer().backends.cuda.cupy

    @property
    def dtype(self) -> type[np.floating]:
        return np.float16 if self.precision == "fp16" else np.float32

    @property
    def layers(self) -> "Layers":
        if self.compiled:
            from kifumill_core.network.chainer.compiled import CompiledLayers

            return CompiledLayers()
        from kifumill_core.network.chainer.layers import CudnnLayers, WinogradLayers

        return CudnnLayers() if self.cudnn else WinogradLayers()

    def to_host(self, array: Any) -> np.ndarray:
        """A NumPy copy. On a GPU it waits for the work that makes the array."""
        if self.gpu < 0:
            return np.array(array)
        _select(self.gpu)
        return array.get()

    def to_host_later(self, *arrays: Any) -> Callable[[], Sequence[np.ndarray]]:
        """Queue copies to pinned memory, within `active`. The result waits for them."""
        if self.gpu < 0:
            return lambda: arrays
        cuda = import_chainer().backends.cuda
        copies = [cuda.cupyx.empty_pinned(array.shape, array.dtype) for array in arrays]
        for array, copy in zip(arrays, copies, strict=True):
            array.get(out=copy, blocking=False)
        done = cuda.Event(block=True, disable_timing=True)
        done.record()

        def wait() -> Sequence[np.ndarray]:
            _select(self.gpu)
            done.synchronize()
            return copies

        return wait

    @contextmanager
    def active(self) -> Iterator[None]:
        """Direct this thread's array work to the device. Callers check results for NaN."""
        chainer = import_chainer()
        with np.errstate(all="ignore"), chainer.using_config("type_check", False):
            if self.gpu < 0:
                yield
                return
            cuda, device = chainer.backends.cuda, _select(self.gpu)
            with (
                chainer.using_config("autotune", True),
                chainer.using_config("use_cudnn", "auto" if self.cudnn else "never"),
            ):
                # CUPY_TF32 does not reach batched products. The mode of the thread's handle does.
                mode = _CUBLAS_TF32_MATH if self.precision == "tf32" else _CUBLAS_DEFAULT_MATH
                cuda.cublas.setMathMode(device.cublas_handle, mode)
                yield


def _select(gpu: int) -> Any:
    """Make a GPU this thread's own for good, and give CuPy's `Device` for it.

    Chainer and CuPy enter `with Device(n)` around most calls, and leaving it selects the GPU that
    the thread had before. On a new thread that is GPU 0, and selecting it takes memory there.
    """
    device = import_chainer().backends.cuda.Device(gpu)
    device.use()
    return device
