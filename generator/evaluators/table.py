"""The back ends, by their names in `evaluator.backend`."""

from typing import Any

from generator.evaluators.back_end import BackEnd
from generator.evaluators.chainer import Chainer
from generator.evaluators.numba import Numba
from generator.evaluators.onnx.back_ends import OnnxRuntime, TensorRt
from generator.evaluators.torch.back_end import Torch
from kifumill_core.config.evaluator import Backend

BACK_ENDS: dict[Backend, BackEnd[Any]] = {
    "numba": Numba(),
    "onnxruntime": OnnxRuntime(),
    "torch": Torch(),
    "chainer": Chainer(),
    "tensorrt": TensorRt(),
}
DEFAULT: Backend = "onnxruntime"
"""It is always installed and runs any model, so on the CPU it takes what the others decline."""
