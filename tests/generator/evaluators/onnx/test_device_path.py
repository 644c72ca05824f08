"""The parts of the GPU path that a CPU can run."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest

from generator.evaluators import registry
from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.interface import IN_FLIGHT
from generator.evaluators.onnx import back_ends, providers
from generator.evaluators.onnx.bound import BoundEvaluator, move_capacity
from generator.evaluators.onnx.providers import CPU, CUDA, TENSORRT, device_session
from generator.evaluators.onnx.tensorrt_builder import build_in_child
from generator.evaluators.wrapper import wrap
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.intake import parse_model
from kifumill_core.shogi.leaves import MAX_MOVES, new_leaves
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.errors import KifumillError
from tests.models import foreign_model, plain_answers


def wrapped(model, rows):
    parsed, spec = parse_model(model.SerializeToString())
    return wrap(parsed, spec, rows, move_capacity(rows))


def bound(model, rows):
    return BoundEvaluator(lambda: device_session(wrapped(model, rows), [(CPU, {})]), -1, "")


@pytest.mark.parametrize(
    "form", [{}, {"hand_planes": 119}, {"batch": 8}, {"opset": 9}, {"recurrent": True}]
)
def test_the_wrapper_gives_the_models_own_answers(form):
    model = foreign_model(**form)
    evaluator = bound(model, 8)
    for rows in (8, 3, 21):  # full, short, and in several runs
        leaves = trial_leaves((), rows, seed=rows)
        assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).largest < 1e-4


def test_the_wrapper_is_valid_and_every_shape_in_it_is_fixed():
    model = wrapped(foreign_model(), 8)
    onnx.checker.check_model(model, full_check=True)
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert len(values) == len(model.graph.node) - 2
    assert all(d.dim_value for value in values for d in value.type.tensor_type.shape.dim)


def test_a_batch_with_more_moves_than_the_buffer_holds_is_split():
    leaves, model = new_leaves(8), foreign_model()
    leaves.features[:] = sample_leaves(8).features
    leaves.offsets[1:] = np.cumsum([MAX_MOVES, 0, *[MAX_MOVES] * 6])
    leaves.labels[:] = np.random.default_rng(0).integers(2187, size=len(leaves.labels))
    assert leaves.offsets[-1] > 2 * move_capacity(8)
    assert drift(plain_answers(model, leaves), answer(bound(model, 8), leaves)).largest < 1e-4


def test_a_provider_that_falls_back_to_the_cpu_is_an_error(monkeypatch):
    """As when onnxruntime-gpu lists CUDA but cannot load it."""
    model = wrapped(foreign_model(), 4)
    on_cpu = device_session(model, [(CPU, {})])
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(providers, "new_session", lambda *_, **__: on_cpu)
    with pytest.raises(KifumillError, match=f"could not start {CUDA}"):
        device_session(model, providers.cuda_providers(0, "fp32"))

    monkeypatch.setattr(on_cpu, "get_providers", lambda: [CUDA, CPU])
    with pytest.raises(KifumillError, match=r"leaves the model's Conv.* to the CPU"):
        device_session(model, providers.cuda_providers(0, "fp32"))


@pytest.fixture
def sessions(monkeypatch, tmp_path):
    """Each session that a GPU is asked for, as its graph and its options. The CPU runs them."""
    asked = []

    def on_the_cpu(graph, options, files=None):
        asked.append((onnx.load_model_from_string(graph), dict(options)))
        return device_session(graph, [(CPU, {})])

    monkeypatch.setattr(registry, "check_device", lambda *_: None)
    monkeypatch.setattr(back_ends, "device_session", on_the_cpu)
    monkeypatch.setattr(back_ends, "build_in_child", on_the_cpu)
    monkeypatch.setattr(back_ends, "prepare_gpu", lambda _: "a card")
    monkeypatch.setattr(back_ends, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(
        back_ends, "BoundEvaluator", lambda made, _, name: BoundEvaluator(made, -1, name)
    )
    return asked


def arithmetic(graph, options):
    """The lowest precision that the runtime may use for a graph, by its documented options."""
    halved = any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.graph.initializer)
    if halved or options.get(TENSORRT, {}).get("trt_fp16_enable") == "True":
        # Without `use_tf32`, cuDNN would run fp16 too with no tensor cores.
        return "fp16" if options[CUDA].get("use_tf32", "1") == "1" else "slow fp16"
    return "tf32" if options[CUDA].get("use_tf32", "1") == "1" else "fp32"


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_the_gpu_and_precision_that_are_set_reach_every_session(sessions, backend, precision):
    model, leaves = foreign_model(), sample_leaves(8)
    settings = EvaluatorSettings(backend=backend, precision=precision)
    evaluator = registry.open_evaluator(model.SerializeToString(), settings, 3, 8)
    assert drift(plain_answers(model, leaves), answer(evaluator, leaves)).policy_kl < 1e-3
    assert len(sessions) == IN_FLIGHT + (backend == "tensorrt")  # one a lane, and one build
    for graph, options in sessions:
        assert (next(iter(options)) == TENSORRT) == (backend == "tensorrt")
        assert {each["device_id"] for each in options.values()} == {"3"}
        assert arithmetic(graph, options) == precision


def test_no_session_is_run_by_two_threads(monkeypatch):
    runs, run = set(), onnxruntime.InferenceSession.run_with_ortvaluevector

    def noted(session, *arguments):
        runs.add((session, threading.current_thread()))
        return run(session, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_ortvaluevector", noted)
    evaluator = bound(foreign_model(), 4)
    for wait in [evaluator.submit(sample_leaves(4), 4) for _ in range(5)]:
        wait()
    assert len(runs) == len(dict(runs)) == IN_FLIGHT


def test_a_model_that_fp16_spoils_gets_a_session_in_tf32(sessions):
    settings = EvaluatorSettings(backend="onnxruntime", precision="fp16", max_policy_kl=1e-12)
    evaluator = registry.open_evaluator(foreign_model().SerializeToString(), settings, 0, 8)
    assert [arithmetic(*session) for session in sessions] == ["fp16", "fp16", "tf32", "tf32"]
    assert evaluator.fallback.startswith("runs in tf32, not fp16")


@pytest.mark.slow
def test_play_goes_on_during_a_build():
    model, leaves = foreign_model(), sample_leaves(4)
    evaluator, built, batches = bound(model, 4), threading.Event(), 0
    order = wrapped(model, 4).SerializeToString(), [(CPU, {})]
    builder = threading.Thread(target=lambda: (build_in_child(*order), built.set()))
    builder.start()
    while builder.is_alive():
        evaluator.evaluate(leaves, 4)
        batches += 1
        builder.join(0.005)
    assert built.is_set() and batches > 3


@pytest.mark.slow
def test_a_failed_build_gives_its_cause():
    with pytest.raises(KifumillError, match=r"build failed \(this build .* has no Imaginary"):
        build_in_child(wrapped(foreign_model(), 4).SerializeToString(), [("Imaginary", {})])
