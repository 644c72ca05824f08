"""What the NVIDIA driver says of this machine's GPUs, and where CUDA's libraries are.

The driver is asked directly, so that a missing one is named before a framework falls back or fails
obscurely. A GPU's ID is its index among the visible devices.
"""

import ctypes
import functools
import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kifumill_core.errors import KifumillError

OLDEST_CUDA = (12, 0)
CUDA_LIBRARIES = (  # each after those that it needs
    "libcudart.so.12",
    "libnvJitLink.so.12",
    "libnvrtc.so.12",
    "libcublasLt.so.12",
    "libcublas.so.12",
    "libcurand.so.10",
    "libcufft.so.11",
)
CUDNN_LIBRARY = "libcudnn.so.9"
TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    memory_mb: int
    capability: tuple[int, int]


def driver_cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_ask(ctypes.c_int, "cuDriverGetVersion"), 1000)
    return major, rest // 10


def visible_gpus() -> list[Gpu]:
    """Raises if there is no working driver. It takes no memory on any GPU."""
    if _driver().cuInit(0) == _NO_DEVICE:
        return []
    _call("cuInit", 0)
    return [_describe(index) for index in range(_ask(ctypes.c_int, "cuDeviceGetCount"))]


def prepare_gpu(gpu: int) -> Gpu:
    """Raise unless the GPU is there. Call this before importing Chainer or CuPy."""
    try:
        gpus = visible_gpus()
    except KifumillError as error:
        raise KifumillError(f"GPU {gpu} is not usable: {error}, or use the CPU (ID -1)") from None
    if gpu >= len(gpus):
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "" if mask is None else f" with CUDA_VISIBLE_DEVICES={mask!r}"
        choice = f"an ID from 0 to {len(gpus) - 1}, or " if gpus else ""
        raise KifumillError(
            f"there is no GPU {gpu}: {len(gpus)} visible{cause}; give {choice}-1 for the CPU"
        )
    if driver_cuda_version() < OLDEST_CUDA:
        raise KifumillError(f"GPU {gpu} has a driver too old for CUDA 12: install 525 or later")
    for library in CUDA_LIBRARIES:
        load_library(library)
    return gpus[gpu]


def use_gpu(gpu: int) -> None:
    """Direct this thread's CUDA calls to a GPU. Otherwise a copy would open GPU 0 as well."""
    _call("cuCtxSetCurrent", _context(gpu))


def load_library(name: str) -> ctypes.CDLL | None:
    """Load a library from NVIDIA's wheels, where the linker does not look, or from the system."""
    in_wheels = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
    for candidate in (*in_wheels, name):
        with suppress(OSError):
            return ctypes.CDLL(str(candidate))
    return None


def tensorrt_version() -> int | None:
    """Load TensorRT from NVIDIA's wheel or from the system. 10.9.1 is 100901."""
    with suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # it loads its libraries
    libraries = [load_library(name) for name in TENSORRT_LIBRARIES]
    return libraries[0].getInferLibVersion() if libraries[0] and libraries[1] else None


def _describe(gpu: int) -> Gpu:
    device = _ask(ctypes.c_int, "cuDeviceGet", gpu)
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major = _ask(ctypes.c_int, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = _ask(ctypes.c_int, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    memory = _ask(ctypes.c_size_t, "cuDeviceTotalMem_v2", device)
    return Gpu(name.value.decode(errors="replace"), memory >> 20, (major, minor))


@functools.cache
def _context(gpu: int) -> ctypes.c_void_p:
    """The primary context, which CUDA's runtime uses too."""
    device = _ask(ctypes.c_int, "cuDeviceGet", gpu)
    return ctypes.c_void_p(_ask(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device))


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise KifumillError("no NVIDIA driver was found (libcuda.so.1): install one") from None


def _ask(kind: Any, function: str, *arguments: int) -> int:
    """Call a function that answers through its first argument."""
    answer = kind()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        cause = text.value.decode() if text.value else f"error {status}"
        raise KifumillError(f"the NVIDIA driver refused {function} ({cause}): check nvidia-smi")
