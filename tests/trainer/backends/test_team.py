"""Two ranks take the steps that one would. This file is also the second rank's program."""

import os
import subprocess
import sys

import numpy as np
import pytest

from kifumill_core.config.learning import LearnerSettings
from tests.games import random_game
from tests.learning import RECURRENT, encoded, limit_memory, needs_torch, rough_weights, start
from trainer.backends.protocol import State
from trainer.backends.registry import open_backend

SETTINGS = LearnerSettings(backend="torch", clip_norm=1e6, batch_size=64)


def own_minibatch(rank):
    return encoded(random_game(rank, 16), random_game(rank, 16))


def take_a_step(address, rank):
    """Each has its own game, and rank 1 splits. Gives its state and the summed weights."""
    from trainer.backends.torch.team import join_team

    with join_team(address, rank, 2, on_gpu=False, silence_seconds=120) as team:
        backend = open_backend(SETTINGS, -1, ranks=2)
        backend.restore(State.first(rough_weights(RECURRENT)))
        with pytest.MonkeyPatch.context() as patch:
            refused = limit_memory(patch, "torch", 16 if rank else 32, in_backward=True)
            backend.step(own_minibatch(rank), 0.01)
        assert refused == [32] * rank
        assert [team.broadcast(text * (rank == 0)) for text in (b"go", b"")] == [b"go", b""]
        state = backend.state()
        return state, team.add_up(state.weights["stem/W"].astype(np.float64))


@pytest.mark.slow
@needs_torch
def test_both_ranks_step_by_the_mean_of_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address, paths = f"file://{tmp_path}/meeting", {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-P", __file__, address], env=os.environ | paths
    ) as other:
        state, summed = take_a_step(address, 0)
    assert other.returncode == 0
    np.testing.assert_array_equal(summed, 2 * state.weights["stem/W"])
    alone = [start(rough_weights(RECURRENT), SETTINGS) for _ in range(2)]
    for rank, backend in enumerate(alone):
        backend.step(own_minibatch(rank), 0.01)
    for name in ("stem/W/m", "history/R/m", "policy/b/m"):
        wanted = np.mean([backend.state().moments[name] for backend in alone], axis=0)
        np.testing.assert_allclose(state.moments[name], wanted, atol=1e-6)


if __name__ == "__main__":
    take_a_step(sys.argv[1], 1)
