"""The ways of running a network on a GPU that some settings leave open, and that are installed."""

import importlib.metadata
import importlib.util
import re

import onnxruntime
from msgspec.structs import replace

from generator.evaluators.onnx.providers import CUDA, TENSORRT
from kifumill_core.config.evaluator import Backend, Convolutions, EvaluatorSettings
from kifumill_core.network.chainer.setup import chainer_installed
from kifumill_core.system.cuda import tensorrt_version, torch_installed
from kifumill_core.system.errors import KifumillError

_LIBRARIES = re.compile("chainer|cupy|nvidia.cu(blas|dnn)|onnxruntime|tensorrt|torch$|triton")


def is_open(settings: EvaluatorSettings) -> bool:
    """Whether they leave the back end to us, or PyTorch's kind of convolution."""
    is_torch = settings.backend == "torch"
    return (settings.convolutions if is_torch else settings.backend) == "auto"


def candidates(settings: EvaluatorSettings, gpu: int) -> dict[str, EvaluatorSettings]:
    """Settings that leave nothing open, by name. It loads nothing onto the GPU."""
    found = {}
    for backend in _installed(gpu) if settings.backend == "auto" else [settings.backend]:
        if backend == "torch":
            for kind in _convolutions(settings):
                found[f"torch ({kind})"] = replace(settings, backend=backend, convolutions=kind)
        else:
            found[backend] = replace(settings, backend=backend)
    if not found:
        raise KifumillError("no back end for a GPU is installed: run `kifumill setup --gpu`")
    return found


def library_versions() -> list[str]:
    """Of all that a back end's speed and answers depend on."""
    named = ((each.name or "", each) for each in importlib.metadata.distributions())
    return sorted({f"{name} {each.version}" for name, each in named if _LIBRARIES.match(name)})


def triton_installed() -> bool:
    """PyTorch's builds for CUDA bring it."""
    return bool(importlib.util.find_spec("triton"))


def _installed(gpu: int) -> list[Backend]:
    providers = onnxruntime.get_available_providers()
    present: dict[Backend, object] = {
        "torch": torch_installed(gpu),
        "onnxruntime": CUDA in providers,
        "tensorrt": TENSORRT in providers and tensorrt_version(),
        "chainer": chainer_installed() and importlib.util.find_spec("cupy"),
    }
    return [backend for backend, is_there in present.items() if is_there]


def _convolutions(settings: EvaluatorSettings) -> list[Convolutions]:
    if settings.convolutions != "auto":
        return [settings.convolutions]
    if settings.precision in ("auto", "fp16") and triton_installed():
        return ["triton", "fused", "plain"]
    return ["fused", "plain"]
