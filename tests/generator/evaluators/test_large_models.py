"""Models whose weights stay in their files. A small limit makes a small model one of them."""

import os
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.back_end import Order
from generator.evaluators.onnx.bound import BoundEvaluator
from generator.evaluators.onnx.providers import CPU, device_session
from generator.evaluators.registry import open_evaluator
from generator.evaluators.table import BACK_ENDS
from generator.evaluators.torch.plan import convert_for_torch
from kifumill.api.engine import Loaded
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx import model_file
from kifumill_core.network.onnx.intake import (
    admit_model,
    check_model,
    parse_model,
    read_any_model,
    read_model,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.messages import decode_message, encode_message
from tests.learning import needs_torch
from tests.models import (
    converted_to_fp16,
    edit_weight,
    foreign_model,
    plain_answers,
    with_weights_in_fp16,
)

FP32 = EvaluatorSettings(precision="fp32")


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 55_000)


def source():
    """Its first kernel and its table of moves are large enough to be linked."""
    return foreign_model(recurrent=True)


def saved(folder, model=None, side=True):
    folder.mkdir(exist_ok=True)
    onnx.save(model or source(), folder / "m.onnx", save_as_external_data=side, location="m.data")
    return folder / "m.onnx"


@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=needs_torch)])
@pytest.mark.parametrize(
    ("change", "side", "error"),
    [
        (lambda model: model, True, 1e-4),
        (with_weights_in_fp16, True, 0.02),
        (converted_to_fp16, False, 0.02),
    ],
)
def test_it_answers_as_in_one_piece_also_in_another_process(tmp_path, backend, change, side, error):
    large = read_any_model(saved(tmp_path, change(source()), side))
    large = decode_message(encode_message(Loaded(large, -1, b"")), Loaded).model
    assert len(large.graph) < large.size / 3
    evaluator, leaves = (
        open_evaluator(large, EvaluatorSettings(backend=backend), -1, 8),
        trial_leaves((), 8, 1),
    )
    assert drift(plain_answers(source(), leaves), answer(evaluator, leaves)).largest < error


@pytest.mark.parametrize("change", [lambda model: model, converted_to_fp16])
def test_the_fp16_graph_for_a_gpu_still_links_its_weights(tmp_path, change):
    order = Order(EvaluatorSettings(precision="fp16"), 0, 8, None, [])
    large = read_any_model(saved(tmp_path, change(source())))
    form = BACK_ENDS["onnxruntime"].prepare(order, admit_model(large))
    weights = onnx.load_from_string(form.model).graph.initializer
    assert sum(bool(each.external_data) for each in weights) == 2
    evaluator = BoundEvaluator(lambda: device_session(form.model, [(CPU, {})], form.files), -1, "")
    leaves = trial_leaves((), 8, 1)
    assert 0 < drift(plain_answers(source(), leaves), answer(evaluator, leaves)).largest < 0.03


def test_pytorchs_weights_are_made_without_a_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 1_500_000)
    model = onnx.load_from_string(random_model(NetworkSettings(blocks=6, channels=96), 0))
    large = read_any_model(saved(tmp_path, model))
    parsed = parse_model(large)
    tracemalloc.start()
    convert_for_torch(*parsed, "fp32", files=large.files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.9 < peak / large.size < 1.3


def test_its_digest_follows_its_weights_and_not_its_folder(tmp_path):
    first = read_any_model(saved(tmp_path / "a"))
    moved = read_any_model(shutil.copytree(tmp_path / "a", tmp_path / "b") / "m.onnx")
    other = read_any_model(saved(tmp_path / "c", edit_weight(source(), 0, np.negative)))
    assert first.sha256 == moved.sha256 != other.sha256 and first.graph == other.graph


def test_as_bytes_it_can_make_nobody_read_a_file(tmp_path, monkeypatch):
    large = read_any_model(saved(tmp_path))
    monkeypatch.chdir(tmp_path)
    for data in (large.graph, encode_message(large)):
        with pytest.raises(KifumillError, match=r"in another file|not an ONNX model"):
            check_model(data)


@pytest.mark.parametrize("fault", ["above", "absolute", "link", "short"])
def test_weights_outside_its_folder_or_cut_short_are_refused(tmp_path, fault):
    path, outside = saved(tmp_path / "a"), tmp_path / "m.data"
    shutil.copy(side := path.with_suffix(".data"), outside)
    if fault == "link":
        side.unlink()
        side.symlink_to(outside)
    elif fault == "short":
        os.truncate(side, side.stat().st_size - 8)
    else:
        model = onnx.load(path, load_external_data=False)
        location = model.graph.initializer[0].external_data[0]
        location.value = "../m.data" if fault == "above" else str(outside)
        path.write_bytes(model.SerializeToString())
    with pytest.raises(KifumillError, match="cannot read its weights from"):
        read_any_model(path)


def test_nan_in_a_side_file_is_refused(tmp_path):
    with pytest.raises(KifumillError, match="NaN in 'w0'"):
        read_any_model(saved(tmp_path, edit_weight(source(), 0, lambda each: each * np.nan)))


def test_weights_that_change_in_use_stop_the_work(tmp_path):
    evaluator = open_evaluator(large := read_any_model(saved(tmp_path)), FP32, -1, 8)
    os.truncate(tmp_path / "m.data", 0)
    with pytest.raises(KifumillError, match=r"m\.data changed while"):
        answer(evaluator, trial_leaves((), 8, 1))
    with pytest.raises(KifumillError, match=r"m\.data changed while"):
        open_evaluator(large, FP32, -1, 8)


def test_what_cannot_take_it_says_so(tmp_path, monkeypatch):
    with pytest.raises(KifumillError, match=r"limit of 55,000 for this use: .* relabel, test"):
        read_model(path := saved(tmp_path))
    monkeypatch.setattr(BACK_ENDS["numba"], "check", lambda *_: None)
    with pytest.raises(KifumillError, match=r'too large for evaluator\.backend "numba"'):
        open_evaluator(read_any_model(path), EvaluatorSettings(backend="numba"), -1, 8)
    monkeypatch.setattr(model_file, "MAX_LARGE_BYTES", 60_000)
    with pytest.raises(KifumillError, match="over the limit of 60,000: give a smaller one"):
        read_any_model(path)


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data")
@pytest.mark.parametrize("side", [True, False])
def test_a_damaged_graph_gives_a_clean_error(tmp_path, side):
    path = saved(tmp_path, converted_to_fp16(source()), side)
    sound, random, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    letters = np.flatnonzero(np.convolve(sound < 128, np.ones(12), "same") == 12)  # not weights
    for _ in range(40):
        damaged = sound.copy()
        damaged[random.choice(letters, 2)] = random.integers(0, 256, 2)
        damaged.tofile(path)
        try:
            read_any_model(path)
        except KifumillError:
            refused += 1
    assert refused > 20
