"""The back end `numba`: our own int16 kernels on the CPU, for our own network."""

import numpy as np

from generator.evaluators.back_end import BackEnd, Order
from generator.evaluators.interface import Evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.jit.wide import has_pair_products, has_wide_registers
from kifumill_core.network.cpu.forward import CompiledModel
from kifumill_core.network.cpu.packing import pack_network
from kifumill_core.network.onnx.graph import from_onnx, is_exported_here
from kifumill_core.network.onnx.intake import CheckedModel
from kifumill_core.system.errors import KifumillError

_VNNI_MOST_BYTES = 1_900_000
"""With VNNI, ONNX Runtime's int8 gains on our kernels as models grow, and draws level at 4x64."""


class NumbaEvaluator(CompiledModel, Evaluator):
    description = "Numba on the CPU, int16"


class Numba(BackEnd[dict[str, np.ndarray]]):
    form = dict[str, np.ndarray]
    cpu_precisions, gpu_precisions = ("int16",), ()

    def beats_default(self, model: bytes, settings: EvaluatorSettings) -> bool:
        """The kernels use one thread."""
        is_faster = len(model) <= _VNNI_MOST_BYTES or not has_wide_registers()
        return is_faster and settings.cpu_threads == 1 and is_exported_here(model)

    def is_installed(self, gpu: int) -> bool:
        return has_pair_products()

    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        if not self.is_installed(gpu):
            raise KifumillError('the back end "numba" needs a CPU with AVX2: use "auto"')

    def prepare(self, order: Order, checked: CheckedModel) -> dict[str, np.ndarray]:
        return pack_network(from_onnx(checked.proto.SerializeToString()))

    def open(self, order: Order, form: dict[str, np.ndarray]) -> Evaluator:
        return NumbaEvaluator(form)
