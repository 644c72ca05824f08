"""A file in fp16 plays and trains as the same network in float32."""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.onnx.graph import to_onnx
from kifumill_core.network.onnx.intake import check_model, parse_model
from kifumill_core.network.onnx.unfolding import StartingModel
from kifumill_core.network.weights import fold_norms
from kifumill_core.system.errors import KifumillError
from tests.learning import needs_chainer, needs_torch, rough_weights
from tests.models import (
    converted_to_fp16,
    edit_weight,
    foreign_model,
    plain_answers,
    with_weights_in_fp16,
)

NETWORK = NetworkSettings(blocks=1, channels=16)
FORMS = {
    "weights": with_weights_in_fp16,
    "inside": functools.partial(converted_to_fp16, keep_io_types=True),
    "whole": converted_to_fp16,
}
BACK_ENDS = [
    ("auto", "auto"),
    ("onnxruntime", "int8"),
    ("onnxruntime", "fp32"),
    pytest.param("torch", "fp32", marks=needs_torch),
    pytest.param("chainer", "fp32", marks=needs_chainer),
]


@functools.cache
def ours():
    """Its weights are exact in fp16, so to halve it changes no answer."""
    weights = fold_norms(rough_weights(NETWORK, 0))
    rounded = {name: (each * 1024).round() / 1024 for name, each in weights.items()}
    return to_onnx({name: each.astype("f2").astype("f4") for name, each in rounded.items()})


def halved(form):
    return FORMS[form](onnx.load_from_string(ours())).SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("backend", "precision"), BACK_ENDS)
def test_every_evaluator_answers_as_for_the_original(form, backend, precision):
    settings, leaves = (
        EvaluatorSettings(backend=backend, precision=precision),
        trial_leaves((), 8, 1),
    )
    original, half = (open_evaluator(each, settings, -1, 8) for each in (ours(), halved(form)))
    assert half.description == original.description
    assert drift(answer(original, leaves), answer(half, leaves)).largest < 1e-5


@pytest.mark.parametrize("form", FORMS)
def test_our_own_network_is_still_ours_to_train(form):
    assert StartingModel(halved(form)).network == StartingModel(ours()).network is not None


def test_nan_in_fp16_is_refused():
    model = with_weights_in_fp16(edit_weight(foreign_model(), 0, lambda each: each * np.nan))
    with pytest.raises(KifumillError, match="NaN in 'w0_half'"):
        check_model(model.SerializeToString())


@needs_torch
@pytest.mark.slow
def test_a_plain_export_of_a_half_module_plays_and_has_every_weight_to_train():
    import torch

    from tests.torch_models import exported_model

    whole, half = (exported_model("transformer", dtype=each) for each in (torch.float, torch.half))
    leaves = trial_leaves((), 8, 1)
    for backend in ("auto", "torch"):
        evaluator = open_evaluator(
            half, EvaluatorSettings(backend=backend, precision="fp32"), -1, 8
        )
        assert 0 < drift(plain_answers(whole, leaves), answer(evaluator, leaves)).largest < 0.02
    found, wanted = (StartingModel(each).trainable(leaves.features)[0] for each in (half, whole))
    assert sorted(map(np.size, found.values())) == sorted(map(np.size, wanted.values()))
    tensors = parse_model(half)[0].graph.initializer
    assert not any(numpy_helper.to_array(each).dtype == np.float16 for each in tensors)
