"""Every way to run a model gives one with 86 planes the inputs that AobaZero would."""

import numpy as np
import pytest

from generator.evaluators.accuracy import answer
from generator.evaluators.ensemble import Ensemble
from generator.evaluators.onnx.stem import STEM, split_stem
from kifumill_core.network.onnx.editing import with_outputs
from kifumill_core.network.onnx.feeding import plane_feeder
from kifumill_core.network.onnx.intake import new_session, parse_model
from tests.aobazero import SFENS, leaves_of, plain_values
from tests.generator.evaluators.onnx.test_device_path import bound
from tests.generator.evaluators.test_registry import opened
from tests.learning import needs_torch
from tests.models import foreign_model

MODEL = foreign_model(hand_planes=86)


def assert_values(evaluator, wanted, tolerance=1e-5):
    assert wanted.std() > 0.03
    np.testing.assert_allclose(answer(evaluator, leaves_of(SFENS)).values, wanted, atol=tolerance)


@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("torch", marks=needs_torch)])
def test_on_the_cpu(backend):
    assert_values(opened(MODEL, backend=backend, precision="fp32"), plain_values(MODEL, SFENS))


def test_wrapped_for_a_gpu():
    assert_values(bound(MODEL, 32), plain_values(MODEL, SFENS))


def test_in_an_ensemble_with_dlshogis_layout():
    models = foreign_model(1), MODEL
    wanted = np.mean([plain_values(model, SFENS) for model in models], axis=0)
    assert_values(Ensemble([opened(model, precision="fp32") for model in models]), wanted)


def test_the_first_layer_of_int8_reads_the_right_bits():
    model, spec = parse_model(MODEL.SerializeToString())
    (stem, body), features = split_stem(model, spec), leaves_of(SFENS).features
    session = new_session(with_outputs(model, body.graph.node[0].output))
    (wanted,) = session.run(None, plane_feeder(spec, len(SFENS))(features))
    sums = stem.feeder(spec, len(SFENS))(features)[STEM]
    np.testing.assert_allclose(sums.transpose(0, 3, 1, 2), wanted, atol=1e-4)
