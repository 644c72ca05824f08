"""Directs every Python process under run.py to the stub libraries."""

import ctypes
import os
import sys
from ctypes import c_int, c_void_p, py_object
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

STUBS = Path(os.environ["STUB_CUDA_LIBRARIES"])
WRAPPERS = {
    "get_device": "getDevice",
    "set_device": "setDevice",
    "attribute": "deviceGetAttribute",
    "two": "getDeviceCount",
    "malloc": "malloc",
    "malloc_host": "hostAlloc",
    "memcpy": "memcpy memcpyAsync",
    "memset": "memset memsetAsync",
    "sync": "streamSynchronize deviceSynchronize",
    "event": "eventCreateWithFlags",
    "event_sync": "eventSynchronize",
    "free": "free",
    "memory_info": "memGetInfo",
    "python_zero": "eventQuery",
    "zero": "streamIsCapturing pointerGetMemoryType",
    "version": "runtimeGetVersion driverGetVersion",
    "work": "freeHost eventRecord eventDestroy _ensure_context",
}
"""The functions of cupy_runtime.c, and the wrappers in CuPy that each stands for."""
FROM_PYTHON = {
    "getDevice": [c_int],
    "setDevice": [py_object, c_int],
    "getDeviceCount": [c_int],
    "runtimeGetVersion": [c_int],
    "driverGetVersion": [c_int],
    "memGetInfo": [py_object],
    "deviceSynchronize": [py_object],
    "eventCreateWithFlags": [c_void_p, c_int],
    "eventSynchronize": [py_object, c_void_p],
    "eventQuery": [py_object, c_void_p],
    "eventDestroy": [py_object, c_void_p],
    "eventRecord": [py_object, c_void_p, c_void_p],
}
"""The wrappers that Python code calls too, with the types of their result and arguments."""
_load = ctypes.CDLL.__init__


def load_stub_first(self: ctypes.CDLL, name: Any, *arguments: Any, **options: Any) -> None:
    stub = STUBS / Path(name or "none").name
    _load(self, str(stub) if stub.exists() else name, *arguments, **options)


def replace_runtime(runtime: Any) -> None:
    """Other Cython modules take their function pointers from these capsules when they load."""
    stubs, point = ctypes.CDLL("cupy_runtime.so"), ctypes.pythonapi.PyCapsule_SetPointer
    point.argtypes = [py_object, c_void_p]
    functions = {
        name: stubs[f"stub_{stub}"] for stub, names in WRAPPERS.items() for name in names.split()
    }
    signature = ctypes.PYFUNCTYPE(py_object, c_void_p, c_int)
    functions["pointerGetAttributes"] = signature(lambda *_: runtime.PointerAttributes(0, 0, 0, 0))
    runtime._stubs = functions  # keeps the callback alive
    for name in functions.keys() & runtime.__pyx_capi__.keys():
        point(runtime.__pyx_capi__[name], _address(functions[name]))
    for name, (result, *arguments) in FROM_PYTHON.items():
        setattr(runtime, name, ctypes.PYFUNCTYPE(result, *arguments)(_address(functions[name])))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


PATCHES = {
    "cupy_backends.cuda.api.runtime": replace_runtime,
    "cupy": lambda cupy: cupy._core.set_routine_accelerators([]),  # CUB has the static runtime
}


class PatchOnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), PATCHES[name](module))
        return spec


ctypes.CDLL.__init__ = load_stub_first
DRIVER = ctypes.CDLL("libcuda.so.1")
for library in STUBS.glob("lib*.so.*"):  # before PyTorch's own search path finds the real ones
    ctypes.CDLL(str(library))
DRIVER.stub_note(f"process {' '.join(sys.orig_argv[1:])[:200]!r}".encode())
sys.meta_path.insert(0, PatchOnImport())
