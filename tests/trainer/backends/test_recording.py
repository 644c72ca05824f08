"""A recorded gradient against the plain one, on the CPU with a stand-in for CUDA's graphs."""

import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings
from tests.games import random_game
from tests.learning import RECURRENT, encoded, limit_memory, moves_only, rough_weights, start
from trainer.backends.protocol import State
from trainer.backends.splitting import SplittingBackend

torch = pytest.importorskip("torch")

from trainer.backends.torch.backend import TorchFramework  # noqa: E402
from trainer.backends.torch.device import TorchDevice  # noqa: E402
from trainer.backends.torch.recording import Recorder  # noqa: E402

SETTINGS = LearnerSettings(backend="torch", batch_size=32)


class Graphs:
    """A replay does the work again. Capturing does it too, so any trace of that would show."""

    def __init__(self, error=None):
        self.error, self.captures, self.replays, self.alive = error, 0, 0, weakref.WeakSet()

    def aside(self):
        return nullcontext()

    def capture(self, work):
        self.captures += 1
        work()
        if self.error:
            raise self.error

        def replay():
            self.replays += 1
            work()

        self.alive.add(replay)
        return replay


def minibatches(*sizes):
    """Each has its own numbers of legal moves and of targets."""
    return [
        encoded(random_game(n, rows - 1 - n), moves_only(random_game(50 + n, 1 + n)))
        for n, rows in enumerate(sizes)
    ]


def recorded(graphs, compiler=None, stop=None, weights=None):
    recorder = Recorder(graphs, compiler, stop or threading.Event())
    backend = SplittingBackend(TorchFramework(SETTINGS, TorchDevice(-1, "fp32"), 1, recorder), 32)
    backend.restore(State.first(weights or rough_weights()))
    return backend


def assert_plain_steps(backend, sizes=(32, 32)):
    both, steps = (backend, start(backend.state().weights, SETTINGS)), minibatches(*sizes)
    losses = (each.read_losses([each.step(step, 1e-3) for step in steps]) for each in both)
    np.testing.assert_allclose(*losses, rtol=1e-5)
    found, wanted = (each.state() for each in both)
    for name, array in (wanted.weights | wanted.moments).items():
        np.testing.assert_allclose(
            (found.weights | found.moments)[name], array, atol=1e-5, err_msg=name
        )


def test_replays_take_the_plain_steps_around_a_minibatch_of_another_size():
    graphs = Graphs()
    assert_plain_steps(recorded(graphs, weights=rough_weights(RECURRENT)), (32, 32, 32, 20, 32))
    assert (graphs.captures, graphs.replays, len(graphs.alive)) == (2, 4, 1)


def test_compiled_layers_take_the_plain_steps_and_the_trial_has_compiled_them_all():
    programs, graphs = [], Graphs()

    def compiler(program, inputs):
        programs.append(program)
        return torch._dynamo.lookup_backend("aot_eager")(program, inputs)

    backend = recorded(graphs, compiler)
    first = backend.state()
    backend.try_out(first, *minibatches(32))
    in_the_trial = len(programs)
    assert in_the_trial and not graphs.alive
    backend.restore(first)
    assert_plain_steps(backend)
    assert (len(programs), graphs.replays) == (in_the_trial, 3)


def test_without_a_compiler_it_says_so_once_and_still_replays(caplog):
    def compiler(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    backend = recorded(graphs := Graphs(), compiler)
    backend.try_out(first := backend.state(), *minibatches(32))
    backend.restore(first)
    assert_plain_steps(backend)
    (line,) = (each for each in caplog.messages if "the learner" in each)
    assert "uncompiled" in line and "find C compiler. Please" in line and graphs.replays == 3


def test_a_stop_lets_no_further_layer_compile():
    programs, stop, graphs = [], threading.Event(), Graphs()

    def compiler(program, _):
        programs.append(program)
        stop.set()
        return program

    assert_plain_steps(recorded(graphs, compiler, stop))
    assert (len(programs), graphs.captures) == (1, 0)


def test_a_capture_that_fails_leaves_the_plain_steps(caplog):
    assert_plain_steps(recorded(graphs := Graphs(RuntimeError("capture invalidated"))))
    assert graphs.captures == caplog.text.count("without a CUDA graph") == 1


def test_a_capture_that_runs_out_of_memory_leaves_the_steps_in_pieces(monkeypatch):
    backends = (
        recorded(Graphs(RuntimeError("CUDA out of memory."))),
        start(rough_weights(), SETTINGS),
    )
    backends[0].step(*minibatches(32), 1e-3)
    limit_memory(monkeypatch, "torch", 16)
    backends[1].step(*minibatches(32), 1e-3)
    np.testing.assert_equal(*(tuple(each.state()) for each in backends))


def test_the_graph_is_given_up_when_validation_runs_out_of_memory(monkeypatch):
    backend = recorded(graphs := Graphs())
    backend.step(*minibatches(32), 1e-3)
    assert graphs.alive
    limit_memory(monkeypatch, "torch", 16)
    backend.measure(backend.state().weights, minibatches(32))
    assert not graphs.alive
