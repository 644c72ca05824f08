"""A user's module: what is refused, how it is trained, and the files that it starts from."""

import argparse
import itertools
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import encoded, needs_torch
from trainer.backends import module_models
from trainer.backends.module_models import model_answers, module_model, state_dict_in
from trainer.backends.protocol import State
from trainer.backends.registry import open_backend, open_module

pytestmark = needs_torch
torch = pytest.importorskip("torch")
MODULES = Path(__file__).parents[2] / "own_modules.py"


def opened(name, *arguments, **settings):
    name = name if ":" in name else f"{MODULES}:{name}"
    return open_module(NetworkSettings(module=name, module_arguments=[*arguments], **settings), -1)


def started(module, state=None, **settings):
    backend = open_backend(LearnerSettings(batch_size=32, **settings), -1, module=module)
    backend.restore(state or State.first(module.first_weights()))
    return backend


@pytest.fixture(scope="module")
def minibatch():
    return encoded(random_game(0, 32))


@pytest.fixture(scope="module")
def plain():
    return opened("Plain")


@pytest.fixture(scope="module")
def awkward():
    return opened("Awkward")


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("no_such_package.net:Net", [], "No module named 'no_such_package'.*PYTHONPATH"),
        ("/no/such/net.py:Net", [], "not there.*network.module=PATH:Net"),
        ("Missing", [], "has no attribute 'Missing'"),
        ("no_module", [], "gives a int"),
        ("Plain", [4, "rleu"], "cannot be made.*rleu.*module_arguments"),
        ("Plain", [4, "relu", 119], r"fails on inputs of .* \[3, 57, 9, 9\].*entering_king"),
        ("Faulty", ["labels"], r"gives \[\[3, 81\], \[3, 1\]\] for a batch of 3"),
        ("Faulty", ["sigmoid"], "through a sigmoid"),
        ("Faulty", ["gradient"], "backward pass.*inplace"),
        ("Faulty", ["operator"], "cannot be exported.*i0e"),
        ("Faulty", ["batch"], "cannot be exported"),
        ("Faulty", ["number"], "cannot be exported.*answers differ"),
    ],
)
def test_a_module_that_cannot_work_is_refused_with_the_cause(name, arguments, cause, capfd):
    with pytest.raises(KifumillError, match=cause) as refusal:
        module = opened(name, *arguments)
        module.graph(module.first_weights())
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")


def test_a_file_imports_its_neighbours_and_may_not_end_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_neighbour.py").write_text(MODULES.read_text())
    (tmp_path / "trainer.py").write_text("from my_neighbour import Plain\nnet = Plain()")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    module = opened(f"{tmp_path}/trainer.py:Plain", 4, "relu", 119, entering_king=True)
    assert module.first_weights()["hands.weight"].shape == (4, 119, 1, 1)
    with pytest.raises(KifumillError, match="an instance of Plain"):
        opened(f"{tmp_path}/trainer.py:net")
    with pytest.raises(KifumillError, match=r"cannot be imported \(SystemExit"):
        opened(f"{tmp_path}/script.py:Net")


@pytest.mark.slow
def test_each_kind_of_tensor_is_trained_averaged_and_published_as_it_should_be(awkward, minibatch):
    first = awkward.first_weights()
    backend = started(awkward, State.first(first)._replace(graph=awkward.graph(first)))
    steps = [backend.step(minibatch, 0.02) for _ in range(30)]
    before, after = (backend.read_losses([step])[0][0, 0] for step in (steps[0], steps[-1]))
    assert after < 0.95 * before
    state = backend.state()
    for weights in (state.weights, state.averages):
        still = {name for name in first if np.array_equal(first[name], weights[name])}
        assert still == {"frozen", "unused.weight", "unused.bias", "files"}
        assert (weights["passes"], weights["norm.num_batches_tracked"]) == (2**40 + 31, 30)
    assert not np.array_equal(state.weights["places"], state.averages["places"])
    awkward.check(model := backend.export(state.averages))
    returned = state_dict_in(model)
    assert list(returned) == list(awkward.new_instance().state_dict())
    assert returned["second.weight"] is returned["first.weight"] and returned["mask"].min() < -1e38
    np.testing.assert_equal({name: returned[name] for name in first}, state.averages)


def test_decay_spares_vectors_unused_parameters_and_those_that_the_module_names(awkward):
    assert awkward.undecayed >= {"places", "unused.weight", "norm.weight"}
    assert awkward.undecayed.isdisjoint({"first.weight", "board.weight"})


def test_measuring_has_no_dropout_and_leaves_training_as_it_was(awkward, minibatch):
    def trained(is_measured):
        backend, first = started(awkward), awkward.first_weights()
        backend.step(minibatch, 0.01)
        if is_measured:
            losses = [backend.measure(first, [minibatch]) for _ in range(2)]
            np.testing.assert_array_equal(*losses)
        steps = backend.read_losses([backend.step(minibatch, 0.0) for _ in range(2)])
        assert steps[0][0, 0] != steps[1][0, 0], "training has dropout"
        return backend.state()

    np.testing.assert_equal(trained(True), trained(False))


def test_a_state_goes_on_exactly_and_a_parameter_can_be_thawed(plain, awkward, minibatch):
    whole = started(plain)
    whole.step(minibatch, 0.01)
    resumed = started(plain, whole.state())
    for backend in (whole, resumed):
        backend.step(minibatch, 0.01)
    np.testing.assert_equal(whole.state(), resumed.state())
    (frozen := started(awkward)).step(minibatch, 0.01)
    (thawed := started(opened("Awkward", False), frozen.state())).step(minibatch, 0.01)
    moved = thawed.state().weights["frozen"] - frozen.state().weights["frozen"]
    np.testing.assert_allclose(np.abs(moved), 0.01, rtol=0.1)


def test_a_split_minibatch_in_bf16_moves_each_counter_once(awkward, minibatch, monkeypatch):
    logits, kinds = awkward.logits, set()

    def short_of_memory(module, features):
        heads = logits(module, features)
        if len(features) > 16:
            raise RuntimeError("CUDA out of memory.")
        kinds.add(heads["policy"].dtype)
        return heads

    backend = started(awkward, precision="bf16")
    monkeypatch.setattr(awkward, "logits", short_of_memory)
    backend.step(minibatch, 0.01)
    weights = backend.state().weights
    assert (weights["passes"], weights["norm.num_batches_tracked"]) == (2**40 + 2, 1)
    assert kinds == {torch.bfloat16} and weights["places"].dtype == np.float32


def prefixed(prefix, state_dict):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def test_weights_are_read_from_each_kind_of_file(plain, tmp_path):
    weights = {name: np.array(array + 1) for name, array in plain.first_weights().items()}
    tensors = {name: torch.tensor(array) for name, array in weights.items()}
    zeros = {name: 0 * tensor for name, tensor in tensors.items()}
    lightning = prefixed("model.", tensors) | prefixed("ema_model.module.", zeros)
    saved = (
        tensors,
        prefixed("module._orig_mod.", tensors),
        {"epoch": 1, "t": 9, "model": tensors, "optimizer": {"state": {}}, "swa_model": zeros},
        {"epoch": 1, "state_dict": lightning, "hyper_parameters": {"network": "mine"}},
    )
    for index, each in enumerate(saved):
        torch.save(each, tmp_path / f"{index}.pt")
    parts = ["W", "W", "gamma", "beta", "avg_mean", "avg_var", "N", "W", "b", "W", "b"]
    names = [f"{name.split('.')[0]}/{part}" for name, part in zip(weights, parts, strict=True)]
    with (tmp_path / "model-001").open("wb") as file:
        np.savez_compressed(file, **dict(zip(names, weights.values(), strict=True)))
    for path in tmp_path.iterdir():
        np.testing.assert_equal(plain.first_weights(path), weights)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_that_is_not_just_these_weights_is_refused_and_runs_no_code(plain, tmp_path):
    tensors, path = plain.new_instance().state_dict(), tmp_path / "start.pt"
    for saved, cause in (
        ({"model": tensors, "extra": MakesAFile(tmp_path / "made")}, "could run code"),
        ({"model": tensors, "options": argparse.Namespace()}, "holds a argparse.Namespace"),
        ([1, 2], "holds no state_dict"),
        (dict(itertools.islice(tensors.items(), 1, None)), "Missing key.*board.weight"),
        (tensors | {"aux.weight": torch.zeros(1)}, "Unexpected key.*aux.weight"),
        (tensors | {"value.bias": torch.zeros(2)}, "size mismatch for value.bias"),
        (tensors | {"value.bias": torch.tensor([torch.nan])}, "NaN or infinity in 'value.bias'"),
    ):
        torch.save(saved, path)
        with pytest.raises(KifumillError, match=cause):
            plain.first_weights(path)
    assert not (tmp_path / "made").exists()
    whole = path.read_bytes()
    for length in range(0, len(whole), 500):
        path.write_bytes(whole[:length])
        with pytest.raises(KifumillError, match="is damaged"):
            plain.first_weights(path)
    for place, byte in np.random.default_rng(0).integers(0, [len(whole), 256], (60, 2)):
        path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        with suppress(KifumillError):  # any other error would reach the user as a traceback
            plain.first_weights(path)


@pytest.mark.slow
def test_beside_a_gpu_a_child_gives_a_large_models_answers(plain, monkeypatch):
    weights = plain.first_weights()
    model = module_model(plain.graph(weights), weights)
    expected = model_answers(model)
    monkeypatch.setattr(module_models, "CHILD_BYTES", 0)
    monkeypatch.setattr(module_models, "admit_model", pytest.fail)
    np.testing.assert_array_equal(model_answers(model, beside_work=True), expected)
