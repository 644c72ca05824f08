"""ONNX Runtime on a GPU, through CUDA or TensorRT."""

import logging
import os
from contextlib import AbstractContextManager
from pathlib import Path

import onnx
import onnxruntime

from generator.evaluators.host import move_capacity
from generator.evaluators.onnx.bound import BoundEvaluator
from generator.evaluators.onnx.providers import (
    Providers,
    cuda_providers,
    device_session,
    tensorrt_providers,
)
from generator.evaluators.onnx.tensorrt_builder import build_in_child
from generator.evaluators.onnx.tensorrt_cache import EngineCache
from generator.evaluators.wrapper import wrap
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.jit.cache import cache_root
from kifumill_core.network.onnx.intake import CheckedModel
from kifumill_core.system.cuda import prepare_gpu, tensorrt_version

log = logging.getLogger(__name__)


def convert_for_gpu(
    model: CheckedModel, settings: EvaluatorSettings, precision: str, batch_size: int
) -> onnx.ModelProto:
    """The model at its precision, in the wrapper that takes packed bits."""
    rows = model.spec.fixed_batch or batch_size
    halve = precision == "fp16" and settings.backend != "tensorrt"  # that chooses types itself
    return wrap(
        to_fp16(model.proto) if halve else model.proto, model.spec, rows, move_capacity(rows)
    )


def open_on_gpu(
    wrapped: bytes, settings: EvaluatorSettings, precision: str, gpu: int
) -> BoundEvaluator:
    """An evaluator of a model that `wrap` has given packed inputs and gathered logits."""
    tensorrt = settings.backend == "tensorrt"
    description = f"ONNX Runtime, {'TensorRT' if tensorrt else 'CUDA'} on GPU {gpu}, {precision}"

    def bind(providers: Providers) -> BoundEvaluator:
        return BoundEvaluator(lambda: device_session(wrapped, providers), gpu, description)

    if not tensorrt:
        return bind(cuda_providers(gpu, precision))
    with _tensorrt_engine(wrapped, gpu, precision, settings.engine_cache_mb) as folder:
        return bind(tensorrt_providers(gpu, precision, folder))


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes in half precision, with inputs and outputs still in float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16  # it extends sys.path

    return convert_float_to_float16(model, keep_io_types=True)


def _tensorrt_engine(
    model: bytes, gpu: int, precision: str, cache_mb: int
) -> AbstractContextManager[Path]:
    """The folder of the model's engine. It is built once, and every lane's session loads it."""
    toolchain = (
        prepare_gpu(gpu),
        tensorrt_version(),
        onnxruntime.__version__,
        precision,
        os.environ.get("NVIDIA_TF32_OVERRIDE"),
    )
    cache = EngineCache(cache_root() / "tensorrt", cache_mb << 20, repr(toolchain))

    def build(folder: Path) -> None:
        log.info("building a TensorRT engine: the first of its shape can take minutes")
        build_in_child(model, tensorrt_providers(gpu, precision, folder))

    return cache.engine(model, build)
