"""A step before any game has come, so that a learner that cannot work says so at its start.

It uses positions of its own and no generator of the learner's, and the back end forgets it.
"""

from collections.abc import Callable, Iterable

import numpy as np

from kifumill_core.network.encoded import Encoded
from kifumill_core.shogi.leaves import HISTORY_OFFSET, POLICY_LABELS
from kifumill_core.shogi.playouts import sample_leaves
from trainer.backends.splitting import SplittingBackend
from trainer.backends.team import Team
from trainer.learner.checkpoints import Checkpoint, decode_checkpoint, encode_checkpoint


def lead_trial(
    backend: SplittingBackend,
    team: Team,
    batch_size: int,
    checkpoints: Callable[[np.ndarray], Iterable[Checkpoint]],
) -> None:
    """Have every rank take a step from each checkpoint. They are made from the trial's features."""
    minibatch = trial_minibatch(batch_size // team.size)
    for checkpoint in checkpoints(minibatch.features):
        if team.size > 1:
            team.broadcast(encode_checkpoint(checkpoint))
        backend.try_out(checkpoint.state(), minibatch)
    team.broadcast(b"")


def follow_trial(backend: SplittingBackend, team: Team, batch_size: int) -> None:
    """What the other ranks do during `lead_trial`."""
    minibatch = trial_minibatch(batch_size // team.size)
    while checkpoint := team.broadcast(b""):
        backend.try_out(decode_checkpoint(checkpoint, "the leader").state(), minibatch)


def trial_minibatch(rows: int) -> Encoded:
    """One that needs as much memory as any: its histories are full, and it has every target."""
    leaves = sample_leaves(rows)
    leaves.features[:, HISTORY_OFFSET:].view(np.uint16)[:] = 1
    counts = np.diff(leaves.offsets)
    owners = np.repeat(np.arange(rows, dtype=np.int64), counts)
    legal = owners * POLICY_LABELS + leaves.labels[: len(owners)]
    shares, even = (1 / counts[owners]).astype(np.float32), np.full(rows, 0.5, np.float32)
    return Encoded(leaves.features, legal, legal, shares, even, even, np.zeros((rows, 3), np.int8))
