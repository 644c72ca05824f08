"""ONNX Runtime on the CPU, where a kernel unpacks the planes faster than the wrapper graph does."""

import onnxruntime

from generator.evaluators.int8 import quantise
from generator.evaluators.planes import PlaneEvaluator, Planes
from kifumill_core.leaves import Leaves
from kifumill_core.network.intake import OUTPUTS, CheckedModel, ModelSpec, new_session


def open_fp32(model: CheckedModel, batch_size: int) -> PlaneEvaluator:
    return _evaluator(model.session, model.spec, batch_size, "fp32")


def open_int8(
    model: CheckedModel, calibration: Leaves, batch_size: int, threads: int
) -> PlaneEvaluator:
    session = new_session(quantise(model.proto, model.spec, calibration), threads=threads)
    return _evaluator(session, model.spec, batch_size, "int8")


def _evaluator(
    session: onnxruntime.InferenceSession, spec: ModelSpec, batch_size: int, precision: str
) -> PlaneEvaluator:
    def forward(board: Planes, hands: Planes) -> tuple[Planes, Planes]:
        return session.run(OUTPUTS, {"input1": board, "input2": hands})

    return PlaneEvaluator(forward, spec, batch_size, f"ONNX Runtime on the CPU, {precision}")
