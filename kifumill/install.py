"""Adds to this Python environment what a plain install cannot: Chainer, and the GPU runtime.

Chainer ships only as source that needs an old setuptools to build. The GPU build of ONNX Runtime
replaces the CPU one, which no dependency can say.
"""

import importlib
import importlib.metadata
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from kifumill_core.errors import KifumillError
from kifumill_core.network.chainer_setup import chainer_installed

CHAINER = "chainer==7.8.1"
OLD_SETUPTOOLS = "setuptools>=70.1,<81"
ONNXRUNTIME_GPU = "onnxruntime-gpu==1.26.*"  # the last for CUDA 12
GPU_PACKAGES = (
    "cupy-cuda12x==13.6.*",  # the last with cuDNN
    "nvidia-cuda-runtime-cu12==12.8.*",  # CuPy compiles with these headers,
    "nvidia-cuda-nvrtc-cu12==12.8.*",  # and only if the compiler has the same minor version
    "nvidia-nvjitlink-cu12==12.8.*",
    "nvidia-cublas-cu12==12.8.*",
    "nvidia-cufft-cu12==11.3.*",
    "nvidia-curand-cu12==10.3.*",
    "nvidia-cudnn-cu12==9.*",
)
TENSORRT = "tensorrt-cu12-libs==10.*"

log = logging.getLogger(__name__)


def require_chainer() -> None:
    """Offer to install Chainer on a terminal. Anywhere else, stop and name the command."""
    if chainer_installed():
        return
    on_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    question = "The learner needs Chainer, which is not installed. Install it now?"
    if not (on_terminal and typer.confirm(question, default=True, err=True)):
        raise KifumillError(
            "the learner needs Chainer, which is not installed: run `kifumill setup`"
        )
    install_chainer()


def install_chainer() -> None:
    """The old setuptools goes into a scratch folder, and the environment keeps its own."""
    if chainer_installed():
        return
    log.info("installing Chainer")
    with tempfile.TemporaryDirectory(prefix="kifumill-setup-") as scratch:
        if _find_uv():
            constraints = Path(scratch, "constraints.txt")
            constraints.write_text(OLD_SETUPTOOLS)
            _packages("install", "--build-constraint", str(constraints), CHAINER)
        else:
            _packages("install", "--target", scratch, "--no-warn-conflicts", OLD_SETUPTOOLS)
            build = ("--no-build-isolation", "--use-pep517", "--no-deps")
            _packages("install", *build, CHAINER, PYTHONPATH=scratch)
            _packages("install", CHAINER)  # now only what it depends on
    importlib.invalidate_caches()


def install_gpu_runtime(tensorrt: bool) -> None:
    if sys.platform != "linux":
        raise KifumillError("the GPU runtime is for Linux: run `kifumill setup` without --gpu")
    log.info("installing CuPy, CUDA's libraries and the GPU build of ONNX Runtime: several GB")
    # All is downloaded before anything is removed, so that a failure leaves a working install.
    _packages("install", ONNXRUNTIME_GPU, *GPU_PACKAGES)
    if installed_version("onnxruntime"):
        _packages("uninstall", "onnxruntime")  # the two share their files, so this breaks both
        _packages("install", "--force-reinstall", "--no-deps", ONNXRUNTIME_GPU)
    if tensorrt:
        log.info("installing TensorRT")
        _packages("install", TENSORRT)
    importlib.invalidate_caches()


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _find_uv() -> str | None:
    """uv is used if it made this environment, or if there is no pip."""
    settings = Path(sys.prefix, "pyvenv.cfg")
    made_by_uv = settings.is_file() and b"\nuv = " in settings.read_bytes()
    if not made_by_uv and importlib.util.find_spec("pip"):
        return None
    beside_python = shutil.which("uv", path=Path(sys.executable).parent)
    return beside_python or shutil.which(os.environ.get("UV", "uv"))


def _packages(action: str, *arguments: str, **variables: str) -> None:
    if uv := _find_uv():
        command = [uv, "pip", action, "--python", sys.executable]
        command += ["--compile-bytecode"] if action == "install" else []  # as pip does
    else:
        if not importlib.util.find_spec("pip"):
            _run([sys.executable, "-P", "-m", "ensurepip"])
            importlib.invalidate_caches()
        command = [sys.executable, "-P", "-m", "pip", action]
        command += ["--yes"] if action == "uninstall" else []
    _run([*command, "--quiet", *arguments], **variables)


def _run(command: list[str], **variables: str) -> None:
    if subprocess.run(command, env=os.environ | variables, check=False).returncode:
        raise KifumillError(
            f"`{shlex.join(command)}` failed: put right what it printed above, "
            "and run `kifumill setup` again with the same options"
        )
