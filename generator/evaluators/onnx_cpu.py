"""ONNX Runtime on the CPU, where a kernel makes the inputs faster than the wrapper graph does."""

import functools

import numpy as np

from generator.evaluators.host import HostEvaluator, plane_feeder
from generator.evaluators.int8 import quantise
from generator.evaluators.stem import split_stem
from kifumill_core.leaves import FEATURE_BYTES, Leaves
from kifumill_core.network.intake import OUTPUTS, CheckedModel, new_session

_NAME = "ONNX Runtime on the CPU"
_CALIBRATION_BATCH = 16


def open_fp32(model: CheckedModel, batch_size: int) -> HostEvaluator:
    """The model just as it was given: the reference for every other evaluator."""
    forward = functools.partial(model.session.run, OUTPUTS)
    return HostEvaluator(forward, plane_feeder, model.spec, batch_size, f"{_NAME}, fp32")


def open_int8(
    model: CheckedModel, calibration: Leaves, batch_size: int, threads: int
) -> HostEvaluator:
    stem, body = split_stem(model.proto, model.spec) or (None, model.proto)
    new_feeder = stem.feeder if stem else plane_feeder
    rows = model.spec.fixed_batch or _CALIBRATION_BATCH
    batches = -(-len(calibration.features) // rows)
    features = np.resize(calibration.features, (batches, rows, FEATURE_BYTES))  # repeats to fill
    integers = quantise(body, map(new_feeder(model.spec, rows), features))
    forward = functools.partial(new_session(integers, threads=threads).run, OUTPUTS)
    return HostEvaluator(forward, new_feeder, model.spec, batch_size, f"{_NAME}, int8")
