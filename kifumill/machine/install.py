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
from typing import NamedTuple

import typer

from kifumill_core.config import Config
from kifumill_core.network.chainer.setup import chainer_installed
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import config_values, read_settings_history
from kifumill_core.system.cuda import (
    driver_cuda_version,
    installed_cuda,
    require_torch,
    visible_gpus,
)
from kifumill_core.system.errors import KifumillError

CHAINER = "chainer==7.8.1"
OLD_SETUPTOOLS = "setuptools>=70.1,<81"
ONNXRUNTIME_GPU = "onnxruntime-gpu==1.26.*"  # the last for CUDA 12
_TOOLKIT = "cuda-toolkit[cublas,cudart,cufft,curand,nvjitlink,nvrtc]"
"""One release of it, since CuPy compiles only when NVRTC and the headers have the same version."""


class Stack(NamedTuple):
    """Packages that work together on one CUDA.

    The libraries are exactly those that this PyTorch asks for. With any leeway, pip downloads
    gigabytes of other versions and then fails to resolve them.
    """

    onnxruntime: str
    cupy: str
    libraries: tuple[str, ...]
    torch: str
    tensorrt: str


STACKS = {
    12: Stack(
        ONNXRUNTIME_GPU,
        # 13.6 is the last with cuDNN, and has no wheel for Python 3.14.
        "cupy-cuda12x==13.6.*" if sys.version_info < (3, 14) else "cupy-cuda12x==14.2.*",
        (f"{_TOOLKIT}==12.8.1", "nvidia-cudnn-cu12==9.10.2.21"),
        "torch==2.10.0",  # the last for CUDA 12
        "tensorrt-cu12-libs==10.*",
    ),
    13: Stack(
        "onnxruntime-gpu==1.30.*",
        "cupy-cuda13x==14.2.*",
        (f"{_TOOLKIT}==13.0.2", "nvidia-cudnn-cu13==9.19.0.56"),
        "torch==2.11.0",
        "tensorrt-cu13-libs==10.*",
    ),
}
TORCH = "torch>=2.10"
_OLDEST_GPU_FOR_13 = (7, 5)  # Turing

log = logging.getLogger(__name__)


def require_learner(config: Config, folder: Path, gpu: int, ranks: int = 1) -> None:
    """Stop unless the run's learner can go on with these settings, and has its framework."""
    run, settings, foreign = RunFolder(folder, id=""), config.learner, False
    if config.network.module:  # only the learner imports it, and tries it before anything else
        if settings.backend == "chainer":
            raise KifumillError('network.module needs PyTorch: set learner.backend = "torch"')
        require_torch(gpu)
        return
    # The network decides the framework. With Chainer here, the learner finds that out by itself.
    is_unsure = settings.framework(ranks) != settings.framework(ranks, True)
    if _changes_the_network(run, config) or (is_unsure and not chainer_installed()):
        from trainer.learner.beginning import Beginning  # slow, so a plain restart does without

        foreign = Beginning(run, config).is_foreign
    if settings.framework(ranks, foreign) == "torch":
        require_torch(gpu)
    else:
        require_chainer()


def _changes_the_network(run: RunFolder, config: Config) -> bool:
    """Whether this start says anything new of the network's shape or its first weights."""
    if not run.generations():
        return bool(config.learner.start_from)
    recorded, values = read_settings_history(run).in_force(), config_values(config)
    keys = ("learner.start_from", *(key for key in values if key.startswith("network.")))
    return any(values[key] != recorded.get(key) for key in keys)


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


def install_gpu_runtime(tensorrt: bool, torch: bool = False, cuda: int | None = None) -> None:
    """`cuda` is 12 or 13. Without it, `choose_cuda` decides."""
    if sys.platform != "linux":
        raise KifumillError("the GPU runtime is for Linux: run `kifumill setup` without --gpu")
    cuda = cuda or choose_cuda()
    if cuda not in STACKS:
        raise KifumillError(f"there is no stack for CUDA {cuda}: give --cuda 12 or --cuda 13")
    if (present := installed_cuda()) not in (None, cuda):  # their cuDNNs overwrite each other
        raise KifumillError(
            f"this environment has packages for CUDA {present}, and cannot hold CUDA {cuda} too: "
            f"give --cuda {present}, or make a new environment"
        )
    stack = STACKS[cuda]
    log.info("installing CuPy, CUDA %d and the GPU build of ONNX Runtime: several GB", cuda)
    # All is downloaded before anything is removed, so that a failure leaves a working install.
    _packages("install", stack.onnxruntime, stack.cupy, *stack.libraries, *[stack.torch] * torch)
    if installed_version("onnxruntime"):
        _packages("uninstall", "onnxruntime")  # the two share their files, so this breaks both
        _packages("install", "--force-reinstall", "--no-deps", stack.onnxruntime)
    if tensorrt:
        log.info("installing TensorRT")
        _packages("install", stack.tensorrt)
    importlib.invalidate_caches()


def choose_cuda() -> int:
    """The version that this environment has, or else the newest that the driver and GPUs take."""
    if present := installed_cuda():
        return present
    try:
        gpus, supported = visible_gpus(), driver_cuda_version()
    except KifumillError:  # no driver, as on a cluster's login node
        return 12
    recent = gpus and all(gpu.capability >= _OLDEST_GPU_FOR_13 for gpu in gpus)
    return 13 if recent and supported >= (13, 0) else 12


def install_torch() -> None:
    """Beside a GPU runtime it must be for the same CUDA. Otherwise any recent one will do."""
    log.info("installing PyTorch")
    cuda = installed_cuda() if installed_version("onnxruntime-gpu") else None
    _packages("install", STACKS[cuda].torch if cuda else TORCH)
    importlib.invalidate_caches()


def installed_version(package: str) -> str | None:
    """A distribution's version, or None if it is not installed."""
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
