"""What `kifumill doctor` finds on this machine, each finding with its fix.

It must work in a broken environment, so it imports a library only inside the check of it.
"""

import ctypes
import importlib
import importlib.util
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from kifumill.machine.install import installed_version
from kifumill_core.network.chainer.setup import chainer_installed, import_chainer
from kifumill_core.system import cuda
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

_SETUP_GPU = "run `kifumill setup --gpu`"
_CUPY_CUDNN = "run `python -m cupyx.tools.install_library --library cudnn --cuda 12.x`"


class Finding(NamedTuple):
    """A part that is "missing" limits what can run here. A "broken" one is a fault."""

    subject: str
    state: Literal["ok", "missing", "broken"]
    detail: str
    fix: str = ""


def examine_machine() -> Iterator[Finding]:
    """The findings of `doctor`, each as soon as it is known."""
    yield Finding("Python", "ok", f"{platform.python_version()} in {sys.prefix}")
    yield Finding("CPU", "ok", cpu_name())
    checks: list[tuple[str, Callable[[], Finding], str]] = [
        ("kernel cache", _kernel_cache, "reinstall numba"),
        ("driver", _driver, "check nvidia-smi"),
        ("CUDA", _cuda, _SETUP_GPU),  # this loads the libraries that the next ones need
        ("cuDNN", _cudnn, _SETUP_GPU),
        ("providers", _providers, "uninstall onnxruntime and onnxruntime-gpu, then install one"),
        ("TensorRT", _tensorrt, "run `kifumill setup --gpu --tensorrt`"),
        ("CuPy", _cupy, _SETUP_GPU),
        ("Chainer", _chainer, "uninstall chainer, then run `kifumill setup`"),
        ("CuPy's cuDNN", _cupy_cudnn, _CUPY_CUDNN),
        ("PyTorch", _torch, "run `kifumill setup --gpu --torch`"),
    ]
    for subject, check, fix in checks:
        try:
            with warnings.catch_warnings(action="ignore"):
                finding = check()
        except Exception as error:  # a broken install can fail in any way
            finding = _found("broken", one_line(error))
        fix = "" if finding.state == "ok" else finding.fix or fix
        yield finding._replace(subject=subject, fix=fix)


def try_back_ends(gpu: int) -> Iterator[Finding]:
    """Run a network in every way that the device offers, and compare each with the CPU."""
    from generator.evaluators.table import DEFAULT
    from kifumill.machine.cases import agrees, cases_for, drift_from_cpu, lively_model
    from kifumill.machine.own_process import in_own_process
    from kifumill_core.config.learning import NetworkSettings

    try:
        if gpu >= 0:
            cuda.prepare_gpu(gpu)
    except KifumillError as error:
        yield Finding(f"GPU {gpu}", "broken", str(error))
        return
    model = lively_model(NetworkSettings(blocks=4, channels=64))
    for case in cases_for(gpu):
        try:
            loss = in_own_process(drift_from_cpu, case, model)
        except KifumillError as error:
            # A run needs the default back end in fp32, and at the precision that `auto` takes.
            needed = case.backend == DEFAULT and case.precision != "tf32"
            yield Finding(str(case), "broken" if needed else "missing", str(error))
            continue
        detail = f"against fp32 on the CPU: largest difference {loss.largest:.1e}, {loss}"
        if agrees(case, loss):
            yield Finding(str(case), "ok", detail)
        else:
            yield Finding(str(case), "broken", detail, "use another back end or precision")


def cpu_name() -> str:
    """The CPU's model name, or failing that its architecture."""
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()


def _found(state: Literal["ok", "missing", "broken"], detail: str, fix: str = "") -> Finding:
    return Finding("", state, detail, fix)


def _kernel_cache() -> Finding:
    from kifumill_core.jit.folders import cache_folders

    folders = " (read-only), ".join(map(str, cache_folders()))
    return _found("ok", f"{folders} (Numba {installed_version('numba')})")


def _driver() -> Finding:
    if cuda.load_library("libcuda.so.1") is None:
        return _found("missing", "no NVIDIA driver", "to use a GPU, install NVIDIA's, 525 or later")
    gpus, supported = cuda.visible_gpus(), cuda.driver_cuda_version()
    release = ""
    with suppress(OSError):
        release = Path("/sys/module/nvidia/version").read_text().strip() + ", "
    detail = f"{release}for CUDA up to {supported[0]}.{supported[1]}"
    if supported < cuda.OLDEST_CUDA:
        return _found("broken", detail, "install NVIDIA's driver 525 or later")
    if not gpus:
        return _found("missing", f"{detail}, but no GPU is visible", "check CUDA_VISIBLE_DEVICES")
    listed = (f"GPU {index}: {gpu.name}, {gpu.memory_mb} MB" for index, gpu in enumerate(gpus))
    return _found("ok", "; ".join([detail, *listed]))


def _cuda() -> Finding:
    major = cuda.installed_cuda() or cuda.OLDEST_CUDA[0]
    libraries = {name: cuda.load_library(name) for name in cuda.cuda_libraries(major)}
    runtime = libraries[f"libcudart.so.{major}"]
    if runtime is None:
        return _found("missing", f"no CUDA {major} runtime")
    if missing := [name for name, library in libraries.items() if library is None]:
        return _found("missing", f"no {', '.join(missing)}")
    version = ctypes.c_int()
    runtime.cudaRuntimeGetVersion(ctypes.byref(version))
    return _found("ok", f"{version.value // 1000}.{version.value % 1000 // 10}")


def _cudnn() -> Finding:
    if (library := cuda.load_library(cuda.CUDNN_LIBRARY)) is None:
        return _found("missing", "no cuDNN 9, which ONNX Runtime needs on a GPU")
    return _found("ok", _dotted(library.cudnnGetVersion()))


def _providers() -> Finding:
    if installed_version("onnxruntime") and installed_version("onnxruntime-gpu"):
        return _found("broken", "onnxruntime and onnxruntime-gpu are both installed", _SETUP_GPU)
    onnxruntime = importlib.import_module("onnxruntime")
    names = [
        name.removesuffix("ExecutionProvider") for name in onnxruntime.get_available_providers()
    ]
    detail = f"ONNX Runtime {onnxruntime.__version__} has {', '.join(names)}"
    if "CUDA" not in names:
        return _found("missing", f"{detail}, and no CUDA", _SETUP_GPU)
    return _found("ok", detail)


def _tensorrt() -> Finding:
    if (version := cuda.tensorrt_version()) is None:
        return _found("missing", 'no TensorRT 10, which only the back end "tensorrt" needs')
    return _found("ok", _dotted(version))


def _cupy() -> Finding:
    if importlib.util.find_spec("cupy") is None:
        return _found("missing", "no CuPy, which Chainer needs on a GPU")
    return _found("ok", importlib.import_module("cupy").__version__)


def _chainer() -> Finding:
    if not chainer_installed():
        return _found("missing", "no Chainer, which the learner needs", "run `kifumill setup`")
    chainer = import_chainer()
    if "cupy" in sys.modules and not chainer.backends.cuda.available:
        cause = chainer.backends.cuda._resolution_error
        return _found("broken", f"it cannot use this CuPy: {cause}", _SETUP_GPU)
    return _found("ok", chainer.__version__)


def _cupy_cudnn() -> Finding:
    detail = "without cuDNN 8, Chainer uses Winograd convolutions on a GPU"
    if not (chainer_installed() and import_chainer().backends.cuda.available):
        return _found("missing", detail, f"{_SETUP_GPU}, then doctor again")
    backend = import_chainer().backends.cuda
    if not backend.cupy.__version__.startswith("13."):
        return _found("ok", "CuPy has none from version 14, so Chainer uses Winograd convolutions")
    if not backend.cudnn_enabled:
        return _found("missing", detail)
    version = backend.libcudnn.getVersion()
    return _found("ok", f"{version // 1000}.{version % 1000 // 100}.{version % 100}")


def _torch() -> Finding:
    if importlib.util.find_spec("torch") is None:
        return _found("missing", 'no PyTorch, which only the back end "torch" needs')
    torch = importlib.import_module("torch")
    if torch.version.cuda is None:
        return _found("missing", f"{torch.__version__} is for the CPU alone")
    return _found("ok", f"{torch.__version__}, for CUDA {torch.version.cuda}")


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
