"""Judging weights before they are saved or published."""

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.model.encoded import Encoded
from kifumill_core.model.intake import check_model
from kifumill_core.model.network import HEADS
from kifumill_core.model.weights import Weights
from kifumill_core.run.learner_report import Losses
from kifumill_core.system.errors import KifumillError
from trainer.backends.protocol import Backend, LossSums, State

HEALTH_SAMPLES = 256
_WORSE_RATIO, _WORSE_MARGIN = 1.2, 0.3


class DivergenceError(Exception):
    """The weights are unfit to keep. The message says why."""


def mean_losses(sums: LossSums) -> Losses:
    """Each head's loss for one target. A head that had none gets 0."""
    means = dict(zip((head.name for head in HEADS), _means(sums).tolist(), strict=True))
    return Losses(means.pop("policy"), means.pop("value"), means)


def _means(sums: LossSums) -> np.ndarray:
    return sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1)


def healthy_model(
    state: State,
    earlier: list[Weights],
    minibatches: list[Encoded],
    settings: LearnerSettings,
    backend: Backend,
) -> bytes:
    """The averages as ONNX, if they and the weights are finite and not much worse than `earlier`.

    `minibatches` are training positions: on held-out ones, overfitting would look like divergence.
    """
    weights, averages = state.weights, state.averages

    def loss(candidate: Weights) -> float:
        shares = [head.weight(settings) for head in HEADS]
        return float(_means(backend.measure(candidate, minibatches)) @ shares)

    if not all(np.isfinite(array).all() for array in (*weights.values(), *averages.values())):
        raise DivergenceError("its weights are not finite")
    now, before = np.maximum(loss(weights), loss(averages)), min(map(loss, earlier))
    if not now <= _WORSE_RATIO * before + _WORSE_MARGIN:
        raise DivergenceError(f"its loss rose from {before:.3g} to {now:.3g}")
    model = backend.export(averages)
    try:
        check_model(model)
    except KifumillError:
        raise DivergenceError("its model fails a trial run") from None
    return model
