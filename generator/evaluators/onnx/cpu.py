"""ONNX Runtime on the CPU, where a kernel makes the inputs faster than the wrapper graph does."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import onnx

from generator.evaluators.host import Feeder, HostEvaluator, Tensors, plane_feeder
from generator.evaluators.onnx.int8 import quantise
from generator.evaluators.onnx.stem import Stem, split_stem
from kifumill_core.network.onnx.intake import OUTPUTS, CheckedModel, ModelSpec, new_session
from kifumill_core.shogi.leaves import FEATURE_BYTES, Leaves

_NAME = "ONNX Runtime on the CPU"
_CALIBRATION_BATCH = 16


def open_fp32(model: CheckedModel, batch_size: int) -> HostEvaluator:
    """The model just as it was given: the reference for every other evaluator."""
    forward = functools.partial(model.session.run, OUTPUTS)
    return HostEvaluator(forward, plane_feeder, model.spec, batch_size, f"{_NAME}, fp32")


def convert_to_int8(
    model: CheckedModel, calibration: Leaves
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The integer graph, and the fields of the `Stem` that feeds it, if one could be split off."""
    stem, body = split_stem(model.proto, model.spec) or (None, model.proto)
    inputs = calibration_inputs(model.spec, calibration, stem.feeder if stem else plane_feeder)
    return quantise(body, inputs), stem._asdict() if stem else {}


def calibration_inputs(
    spec: ModelSpec,
    calibration: Leaves,
    new_feeder: Callable[[ModelSpec, int], Feeder] = plane_feeder,
) -> Iterator[Tensors]:
    """A model's inputs for these positions, a batch at a time."""
    rows = spec.fixed_batch or _CALIBRATION_BATCH
    batches = -(-len(calibration.features) // rows)
    features = np.resize(calibration.features, (batches, rows, FEATURE_BYTES))  # repeats to fill
    return map(new_feeder(spec, rows), features)


def open_on_cpu(
    graph: onnx.ModelProto | bytes,
    stem: dict[str, np.ndarray],
    spec: ModelSpec,
    precision: str,
    batch_size: int,
    threads: int,
) -> HostEvaluator:
    """An evaluator of `graph`. A `stem` that is not empty stands in for its first layer."""
    forward = functools.partial(new_session(graph, threads=threads).run, OUTPUTS)
    new_feeder = Stem(**stem).feeder if stem else plane_feeder
    return HostEvaluator(forward, new_feeder, spec, batch_size, f"{_NAME}, {precision}")


def open_int8(
    model: CheckedModel, calibration: Leaves, batch_size: int, threads: int
) -> HostEvaluator:
    """An evaluator of the model in int8, with ranges from the `calibration` positions."""
    graph, stem = convert_to_int8(model, calibration)
    return open_on_cpu(graph, stem, model.spec, "int8", batch_size, threads)
