"""All of loading a model that needs no device: checks, reference answers, and conversion.

It takes seconds for a large model, mostly under the GIL, so a worker in play has a child do it.
"""

import os
from collections.abc import Iterable

import msgspec
import numpy as np
import onnx

from generator.evaluators.accuracy import Answers, sound_answers
from generator.evaluators.host import Tensors
from generator.evaluators.onnx.cpu import calibration_inputs, convert_to_int8, open_fp32
from generator.evaluators.onnx.gpu import convert_for_gpu
from generator.evaluators.torch.plan import Plan, convert_for_torch, has_finite_filters
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.cpu.packing import pack_network
from kifumill_core.network.onnx.graph import from_onnx
from kifumill_core.network.onnx.intake import CheckedModel, ModelSpec, admit_model
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ask_child, serve

LOSSY = ("int8", "int16", "fp16")
"""The precisions whose answers are compared with fp32's."""
_NICENESS = 10


class Order(msgspec.Struct, frozen=True):
    """How a model is to be checked and converted."""

    settings: EvaluatorSettings
    precision: str
    gpu: int
    batch_size: int
    trial: list[np.ndarray]
    """The columns of the `Leaves` on which the model is tried."""
    calibration: list[np.ndarray]
    """The same for int8's ranges. Empty at any other precision."""


class Prepared(msgspec.Struct):
    """A checked model in the form that one back end takes."""

    spec: ModelSpec
    graph: bytes = b""
    """For ONNX Runtime."""
    plan: Plan | None = None
    """For PyTorch."""
    arrays: dict[str, np.ndarray] = {}
    """Numba's, PyTorch's or Chainer's weights, or int8's first layer."""
    reference: list[np.ndarray] = []
    """The columns of fp32's `Answers` to the trial, for a lossy precision."""
    refusal: str = ""
    """Why the model cannot be converted to this precision, if it cannot."""

    def reference_answers(self) -> Answers | None:
        return Answers(*self.reference) if self.reference else None


def prepare(order: Order, model: bytes, checked: CheckedModel | None = None) -> Prepared:
    """Raises if the model is of no use at any precision."""
    checked = checked or admit_model(model, order.settings.cpu_threads)
    prepared, backend = Prepared(checked.spec), order.settings.backend
    if order.precision in LOSSY:
        prepared.reference = list(sound_answers(open_fp32(checked, 16), Leaves(*order.trial)))
    if backend == "chainer":
        prepared.arrays = from_onnx(model)
    elif backend == "torch" and order.precision != "int8":
        _plan_for_torch(prepared, checked, order.precision)
    else:
        try:
            if backend == "torch":
                inputs = calibration_inputs(checked.spec, Leaves(*order.calibration))
                _plan_for_torch(prepared, checked, order.precision, inputs)
            elif order.precision == "int16":
                prepared.arrays = pack_network(from_onnx(model))
            else:
                graph, prepared.arrays = _convert_for_onnx_runtime(order, checked)
                prepared.graph = graph.SerializeToString()
        except KifumillError as error:
            prepared.refusal = str(error)
    return prepared


def prepare_in_child(order: Order, model: bytes) -> Prepared:
    """Check and convert an ONNX model in a child process, clear of this one's GIL."""
    return ask_child(__name__, order, model, Prepared)


def _plan_for_torch(
    prepared: Prepared, model: CheckedModel, precision: str, calibration: Iterable[Tensors] = ()
) -> None:
    prepared.plan, weights = convert_for_torch(model.proto, model.spec, precision, calibration)
    prepared.arrays = {"weights": weights}
    if not has_finite_filters(prepared.plan, weights):
        prepared.refusal = "its weights are too large"


def _convert_for_onnx_runtime(
    order: Order, model: CheckedModel
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    if order.gpu >= 0:
        return convert_for_gpu(model, order.settings, order.precision, order.batch_size), {}
    if order.precision == "int8":
        return convert_to_int8(model, Leaves(*order.calibration))
    return model.proto, {}


def _prepare_beside_play(order: Order, model: bytes) -> Prepared:
    if order.gpu >= 0:  # the search threads must keep the device fed
        os.nice(_NICENESS)
    return prepare(order, model)


if __name__ == "__main__":
    serve(Order, _prepare_beside_play)
