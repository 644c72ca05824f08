"""What the NVIDIA driver says of this machine's GPUs, and where CUDA's libraries are.

The driver is asked directly, so that a missing one is named before a framework falls back or fails
obscurely. A GPU's ID is its index among the visible devices.
"""

import ctypes
import functools
import importlib
import importlib.metadata
import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kifumill_core.system.errors import KifumillError

OLDEST_CUDA = (12, 0)
CUDNN_LIBRARY = "libcudnn.so.9"
TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")

_NO_DEVICE = 100
_OLDEST_DRIVERS = {12: 525, 13: 580}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC


class Gpu(NamedTuple):
    """A GPU as its driver describes it."""

    name: str
    memory_mb: int
    capability: tuple[int, int]


def installed_cuda() -> int | None:
    """The CUDA, 12 or 13, that this environment's packages are for. None if it has none."""
    for major in (13, 12):
        for package in (f"cupy-cuda{major}x", f"nvidia-cudnn-cu{major}"):
            if any(importlib.metadata.distributions(name=package)):
                return major
    return None


def torch_installed(gpu: int) -> bool:
    """Whether there is a PyTorch for this device. It is not imported, which takes seconds."""
    found = next(iter(importlib.metadata.distributions(name="torch")), None)
    return found is not None and (gpu < 0 or not found.version.endswith("+cpu"))


def require_torch(gpu: int) -> None:
    """Raise, with the command that installs it, unless there is a PyTorch for this device."""
    if not torch_installed(gpu):
        command = "kifumill setup" + " --gpu" * (gpu >= 0) + " --torch"
        raise KifumillError(f"there is no PyTorch for this device: run `{command}`")


def cuda_libraries(major: int) -> list[str]:
    """The runtime first, and each of the others after those that it needs."""
    names = ("cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas")
    return [
        *(f"lib{name}.so.{major}" for name in names),
        "libcurand.so.10",
        f"libcufft.so.{major - 1}",
    ]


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
    major = installed_cuda() or OLDEST_CUDA[0]
    if driver_cuda_version() < (major, 0):
        raise KifumillError(
            f"GPU {gpu} has a driver too old for CUDA {major}: "
            f"install {_OLDEST_DRIVERS[major]} or later"
        )
    for library in cuda_libraries(major):
        load_library(library)
    return gpus[gpu]


def use_gpu(gpu: int) -> None:
    """Direct this thread's CUDA calls to a GPU. Otherwise a copy would open GPU 0 as well."""
    _call("cuCtxSetCurrent", _context(gpu))


def bus_id(gpu: int) -> str:
    """How `nvidia-smi` finds a GPU, whatever CUDA_VISIBLE_DEVICES says."""
    name = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", name, len(name), _ask(ctypes.c_int, "cuDeviceGet", gpu))
    return name.value.decode()


def pinned_zeros(gpu: int, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array in page-locked memory, which a GPU can copy to and from while it computes."""
    size, address = np.dtype(dtype).itemsize * int(np.prod(shape)), ctypes.c_void_p()
    use_gpu(gpu)
    _call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(size), 0)
    memory = (ctypes.c_byte * size).from_address(address.value or 0)
    weakref.finalize(memory, _driver().cuMemFreeHost, address).atexit = False
    ctypes.memset(memory, 0, size)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


def load_library(name: str) -> ctypes.CDLL | None:
    """Load a library such as `libcublas.so.12`, wherever it is installed. None if it is not."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with suppress(RuntimeError):  # it is missing, or pathfinder does not know it, as with TensorRT
        load_nvidia_dynamic_lib(name.removeprefix("lib").partition(".")[0])
    try:  # pathfinder takes any version, and this takes only the one that is named
        return ctypes.CDLL(name)
    except OSError:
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
    """The primary context, which CUDA's runtime uses too. A thread that waits in it sleeps.

    By default it would spin, and each run of ONNX Runtime ends in such a wait.
    """
    device = _ask(ctypes.c_int, "cuDeviceGet", gpu)
    _call("cuDevicePrimaryCtxSetFlags_v2", device, _BLOCKING_SYNC)  # also once it is active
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
