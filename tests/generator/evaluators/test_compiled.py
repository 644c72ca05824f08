"""Our own int16 kernels, against ONNX Runtime in fp32."""

from pathlib import Path

import numpy as np
import pytest

from generator.evaluators import numba
from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.registry import check_device, open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.jit.wide import has_pair_products
from kifumill_core.network import description
from kifumill_core.network.cpu.packing import pack_network
from kifumill_core.network.initial import random_model
from kifumill_core.network.layers import Side
from kifumill_core.network.onnx.graph import from_onnx, to_onnx
from kifumill_core.network.weights import fold_norms
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_OFFSET
from kifumill_core.system.errors import KifumillError
from tests.learning import RECURRENT, TINY, rough_weights
from tests.models import foreign_model, plain_answers

pytestmark = pytest.mark.skipif(not has_pair_products(), reason="needs a CPU with AVX2")


@pytest.fixture
def leaves():
    return trial_leaves((), 24, seed=9)


def opened(model, **settings):
    return open_evaluator(model, EvaluatorSettings(**settings), -1, 16)


def assert_agrees(folded, leaves):
    wanted = plain_answers(to_onnx(folded), leaves)
    found = answer(numba.NumbaEvaluator(pack_network(folded)), leaves)
    assert abs(found.logits - wanted.logits).max() < 0.01 * abs(wanted.logits).max()
    np.testing.assert_allclose(found.values, wanted.values, atol=0.003)


@pytest.mark.parametrize(
    "network",
    [
        NetworkSettings(),
        NetworkSettings(blocks=1, channels=5, entering_king=True),
        NetworkSettings(blocks=3, channels=40, global_pooling=False),
        NetworkSettings(blocks=5, channels=16),
        NetworkSettings(blocks=1, channels=72),
        NetworkSettings(value_head="flat"),
        NetworkSettings(blocks=1, channels=160, value_head="flat"),
        NetworkSettings(blocks=2, channels=192),
    ],
)
def test_every_shape_of_network_agrees(network, leaves):
    assert_agrees(fold_norms(rough_weights(network)), leaves)


SMALL = NetworkSettings(blocks=3, channels=8)


def alter(monkeypatch, **changes):
    """Describe the network with these layers changed, each by a dict of fields."""
    describe = description.describe

    def altered(*arguments):
        network = describe(*arguments)
        layers = [each._replace(**changes.get(each.name, {})) for each in network.layers]
        return network._replace(layers=layers)

    monkeypatch.setattr(description, "describe", altered)
    monkeypatch.setattr("kifumill_core.network.initial.describe", altered)


def test_the_kernels_follow_a_description_with_other_pooling_names_and_sizes(monkeypatch, leaves):
    alter(
        monkeypatch,
        block0a={"side": None},
        block1a={"side": Side("mean", "middle/pool", 8, gain=2)},
        pooled={"outputs": 20},
        means={"name": "averages", "outputs": 20},
        hidden={"source": "averages", "inputs": 20},
    )
    folded = fold_norms(rough_weights(SMALL))
    assert "middle/pool" in folded and "block0a/pool" not in folded
    assert folded["hidden/W"].shape == (20, 32)
    assert_agrees(folded, leaves)


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        ("block1b", {"skip": ""}),
        ("block1b", {"skip": "stem"}),
        ("block1b", {"side": Side("mean", "block1b/pool", 8, gain=1)}),
        ("block1a", {"size": 1}),
        ("policy", {"source": "block1b"}),
        ("hidden", {"relu": False}),
        ("pooled", {"relu": False}),
    ],
)
def test_a_description_that_the_kernels_cannot_run_is_left_to_onnx_runtime(
    monkeypatch, leaves, layer, change
):
    alter(monkeypatch, **{layer: change})
    model = to_onnx(fold_norms(rough_weights(SMALL)))
    evaluator = opened(model, backend="numba", max_policy_kl=10, max_value_error=1)
    assert evaluator.fallback.endswith(f"not int16: the kernels cannot run the layer {layer}")
    assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 1e-4


def test_weights_that_the_description_lacks_are_not_passed_over():
    folded = fold_norms(rough_weights(SMALL)) | {"block0a/gate": np.ones(8, np.float32)}
    with pytest.raises(KifumillError, match="do not know the weights block0a/gate"):
        pack_network(folded)


def test_a_model_of_the_first_release_agrees(leaves):
    sample = Path(__file__).parents[2] / "data/formats/model-1.onnx"
    assert_agrees(from_onnx(sample.read_bytes()), leaves)


@pytest.mark.parametrize("pattern", [np.ones(9), [1, 0, 0] * 3, [1, 0, 0, 1, 0, 1, 0, 0, 1]])
def test_the_largest_sums_do_not_overflow(pattern, leaves):
    """Weights of one sign, and every plane set on the squares that a transform adds together."""
    folded = fold_norms(rough_weights(NetworkSettings(blocks=1, channels=32)))
    folded["stem/W"][:] = 0.01 * (pattern[1] or np.pad([[1]], 1)[..., None, None])
    for name in ("block0a/W", "block0b/W"):
        folded[name][:] = 0.01
    for name in ("hand/W", "stem/b", "pooled/W"):
        folded[name][:] = 0
    plane = np.packbits(np.outer(pattern, pattern).ravel() > 0, bitorder="little")
    leaves.features[:, :HAND_OFFSET] = np.tile(plane, BOARD_PLANES)
    assert_agrees(folded, leaves)


def test_a_board_of_zeros_and_a_dead_channel_are_no_trouble(leaves):
    folded = fold_norms(rough_weights())
    folded["block0a/b"][:], folded["stem/W"][..., 0], folded["block0b/W"][..., 1] = -1e6, 0, 0
    assert_agrees(folded, leaves)


def test_a_row_does_not_depend_on_the_others_and_no_other_is_written(leaves):
    evaluator = opened(to_onnx(fold_norms(rough_weights())))
    whole = answer(evaluator, leaves)
    leaves.features[:4], leaves.logits[:], leaves.values[:] = 0, 99, 99
    evaluator.evaluate(leaves, 5)
    fifth = slice(*leaves.offsets[4:6])
    assert leaves.logits[fifth].tolist() == whole.logits[fifth].tolist()
    assert leaves.values[4:].tolist() == [whole.values[4], *[99] * 19]
    assert leaves.logits[fifth.stop] == 99


def test_by_default_the_kernels_take_just_what_they_can(caplog):
    ours = random_model(TINY, 0)
    assert opened(ours).description == "Numba on the CPU, int16"
    others = [
        opened(random_model(RECURRENT, 0)),
        opened(foreign_model().SerializeToString()),
        opened(ours, cpu_threads=2),
        opened(ours, backend="onnxruntime"),
        opened(ours, precision="int8"),
    ]
    assert {each.description for each in others} == {"ONNX Runtime on the CPU, int8"}
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_vnni", "blocks", "library"), [(False, 6, "Numba"), (True, 4, "Numba"), (True, 6, "ONNX")]
)
def test_with_vnni_a_large_model_is_left_to_onnx_runtime(monkeypatch, has_vnni, blocks, library):
    monkeypatch.setattr(numba, "has_wide_registers", lambda: has_vnni)
    model = random_model(NetworkSettings(blocks=blocks, channels=64), 0)
    assert opened(model).description.startswith(library)


@pytest.mark.parametrize("settings", [{"backend": "numba"}, {"precision": "int16"}])
def test_asked_for_by_name_they_say_why_a_model_is_not_theirs(settings, leaves):
    model = random_model(RECURRENT, 0)
    evaluator = opened(model, **settings)
    assert evaluator.fallback == "runs in fp32, not int16: the kernels have no LSTM"
    assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 1e-5


def test_a_model_that_drifts_too_far_runs_in_fp32():
    evaluator = opened(to_onnx(fold_norms(rough_weights())), max_value_error=0)
    assert evaluator.description == "ONNX Runtime on the CPU, fp32"


def test_without_avx2_onnx_runtime_plays_and_the_kernels_are_refused(monkeypatch):
    monkeypatch.setattr(numba, "has_pair_products", lambda: False)
    assert opened(random_model(TINY, 0)).description.startswith("ONNX Runtime")
    with pytest.raises(KifumillError, match="needs a CPU with AVX2"):
        check_device(EvaluatorSettings(backend="numba"), -1)


@pytest.mark.parametrize(("backend", "precision"), [("numba", "fp32"), ("torch", "int16")])
def test_the_kernels_and_int16_go_together(backend, precision):
    with pytest.raises(ValueError, match="int16"):
        EvaluatorSettings(backend=backend, precision=precision)
