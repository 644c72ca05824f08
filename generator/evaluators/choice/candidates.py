"""The ways of running a network on a GPU that some settings leave open, and that are installed."""

import importlib.metadata
import re

from msgspec.structs import replace

from generator.evaluators.table import BACK_ENDS
from kifumill_core.config.evaluator import Backend, EvaluatorSettings
from kifumill_core.system.errors import KifumillError

_LIBRARIES = re.compile("chainer|cupy|nvidia.cu(blas|dnn)|onnxruntime|tensorrt|torch$|triton")


def candidates(settings: EvaluatorSettings, gpu: int) -> dict[str, EvaluatorSettings]:
    """By name, settings that each name one way to run. It loads nothing onto the GPU."""
    found: dict[str, EvaluatorSettings] = {}
    for name in _installed(gpu) if settings.backend == "auto" else [settings.backend]:
        if BACK_ENDS[name].offers(settings.precision, gpu):
            found |= BACK_ENDS[name].variants(replace(settings, backend=name))
    if not found:
        raise KifumillError("no back end for a GPU is installed: run `kifumill setup --gpu`")
    return found


def library_versions() -> list[str]:
    """The names and versions of the libraries that a back end's speed and answers depend on."""
    named = ((each.name or "", each) for each in importlib.metadata.distributions())
    return sorted({f"{name} {each.version}" for name, each in named if _LIBRARIES.match(name)})


def _installed(gpu: int) -> list[Backend]:
    return [name for name, back_end in BACK_ENDS.items() if back_end.is_installed(gpu)]
