"""ONNX Runtime's GPU providers: their options, their libraries, and proof that they are in use."""

from pathlib import Path

import onnx
import onnxruntime

from kifumill_core.network.onnx.intake import new_session
from kifumill_core.network.onnx.model_file import WeightFiles
from kifumill_core.system.cuda import CUDNN_LIBRARY, cuda_libraries, load_library, tensorrt_version
from kifumill_core.system.errors import KifumillError

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"

Providers = list[tuple[str, dict[str, str]]]
"""Names and options, most wanted first."""

_HEAVY_OPERATORS = {
    *("Attention", "Conv", "Einsum", "Gemm", "LSTM", "MatMul"),
    *("FusedConv", "FusedGemm", "FusedMatMul"),
}


def cuda_providers(gpu: int, precision: str) -> Providers:
    """ONNX Runtime's providers and their options for this GPU and precision."""
    tensor_cores = "0" if precision == "fp32" else "1"
    options = {
        "device_id": str(gpu),
        "use_tf32": tensor_cores,  # 0 deselects the tensor cores for every type, fp16 too
        "prefer_nhwc": tensor_cores,  # their layout
        "fuse_conv_bias": "1" if precision == "fp16" else "0",
        "cudnn_conv_algo_search": "HEURISTIC",  # the default times them all, for each new model
        "arena_extend_strategy": "kSameAsRequested",  # shapes are fixed, and the GPU is shared
    }
    return [(CUDA, options)]


def tensorrt_providers(gpu: int, precision: str, cache: Path) -> Providers:
    """CUDA takes any node that TensorRT does not."""
    options = {
        "device_id": str(gpu),
        "trt_fp16_enable": str(precision == "fp16"),
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(cache),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(cache),
    }
    return [(TENSORRT, options), *cuda_providers(gpu, precision)]


def require_libraries(tensorrt: bool) -> None:
    """Load what the provider links to, or say what is missing."""
    fix = "run `kifumill setup --gpu --tensorrt`" if tensorrt else "run `kifumill setup --gpu`"
    provider = TENSORRT if tensorrt else CUDA
    if provider not in onnxruntime.get_available_providers():
        raise KifumillError(f"this build of ONNX Runtime has no {provider}: {fix}")
    needed = (*cuda_libraries(int(onnxruntime.cuda_version.split(".")[0])), CUDNN_LIBRARY)
    if missing := [name for name in needed if not load_library(name)]:
        raise KifumillError(f"{provider} cannot load {', '.join(missing)}: {fix}")
    if tensorrt and tensorrt_version() is None:
        raise KifumillError(f"{provider} cannot load TensorRT 10: {fix}")


def device_session(
    model: onnx.ModelProto | bytes, providers: Providers, files: WeightFiles | None = None
) -> onnxruntime.InferenceSession:
    """When a provider fails or lacks an operator, ONNX Runtime uses the CPU. That is an error."""
    wanted = providers[0][0]
    if wanted not in onnxruntime.get_available_providers():
        raise KifumillError(f"this build of ONNX Runtime has no {wanted}: run `kifumill doctor`")
    # Only errors: 1.30 warns at every session that its CUDA provider is built in and no plugin.
    onnxruntime.set_default_logger_severity(3)
    session = new_session(model, providers, files=files)
    if session.get_providers()[0] != wanted:
        raise KifumillError(f"ONNX Runtime could not start {wanted}: run `kifumill doctor`")
    on_cpu = {
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == CPU != wanted
        for node in part.get_nodes()
    }
    if stranded := sorted(on_cpu & _HEAVY_OPERATORS):
        raise KifumillError(
            f"{wanted} leaves the model's {', '.join(stranded)} to the CPU: export it with opset 17"
        )
    return session
