"""Judging weights before they are saved or published."""

import numpy as np

from kifumill_core.chainer.device import ChainerDevice
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.model.intake import check_model
from kifumill_core.model.onnx_graph import to_onnx
from kifumill_core.model.weights import Weights, fold_norms
from kifumill_core.replay.samples import Encoded
from kifumill_core.run.learner_report import Losses
from kifumill_core.system.errors import KifumillError
from trainer.backends.chainer import LossSums, measure

HEALTH_SAMPLES = 256
_WORSE_RATIO, _WORSE_MARGIN = 1.2, 0.3


class DivergenceError(Exception):
    """The weights are unfit to keep. The message says why."""


def mean_losses(sums: LossSums) -> Losses:
    return Losses(*(sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1)).tolist())


def healthy_model(
    weights: Weights,
    averages: Weights,
    earlier: list[Weights],
    batches: list[Encoded],
    settings: LearnerSettings,
    backend: ChainerDevice,
) -> bytes:
    """The averages as ONNX, if they and the weights are finite and not much worse than `earlier`.

    `batches` are training positions: on held-out ones, overfitting would look like divergence.
    """

    def loss(candidate: Weights) -> float:
        losses = mean_losses(measure(candidate, batches, settings, backend))
        return losses.policy + settings.value_weight * losses.value

    if not all(np.isfinite(array).all() for array in (*weights.values(), *averages.values())):
        raise DivergenceError("its weights are not finite")
    now, before = np.maximum(loss(weights), loss(averages)), min(map(loss, earlier))
    if not now <= _WORSE_RATIO * before + _WORSE_MARGIN:
        raise DivergenceError(f"its loss rose from {before:.3g} to {now:.3g}")
    model = to_onnx(fold_norms(averages))
    try:
        check_model(model)
    except KifumillError:
        raise DivergenceError("its model fails a trial run") from None
    return model
