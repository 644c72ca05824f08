"""The loss, and AdamW steps on it, in Chainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.backend import Backend
from kifumill_core.network.chainer_setup import import_chainer
from kifumill_core.network.resnet import ResNet
from kifumill_core.network.weights import Weights, fold_norms
from kifumill_core.samples import Encoded

LossSums = NDArray[np.float64]
"""(2, 2): for the policy and for the value, a sum of losses and the samples that it covers."""

_ILLEGAL_LOGIT = -1e9
_MOMENTS = ("m", "v")


def value_targets(
    results: NDArray[np.float32], search_values: NDArray[np.float32], search_share: float
) -> NDArray[np.float32]:
    """A mix of the two where both exist, the one that does otherwise, or NaN."""
    mixed = (1 - search_share) * results + search_share * search_values
    return np.where(np.isnan(mixed), np.fmax(results, search_values), mixed)


def learning_rate(settings: LearnerSettings, step: int) -> float:
    """A linear warm-up, then an exponential decay to a floor. Steps count from 0."""
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    halvings = (step - settings.warmup_steps) / settings.halving_steps
    return settings.learning_rate * max(settings.rate_floor, 0.5**halvings)


def _losses(network: ResNet, batch: Encoded, search_share: float) -> tuple[Any, Any, int]:
    """The summed policy loss over legal moves, the summed value loss, and the count of values."""
    functions, xp = import_chainer().functions, network.backend.xp
    targets = value_targets(batch.results, batch.search_values, search_share)
    known = ~np.isnan(targets)
    # Uploads come first: one made after the forward pass would wait for the device.
    policy, penalty = batch.policy(xp), (~batch.legal(xp)).astype(np.float32) * _ILLEGAL_LOGIT
    chances, mask = xp.asarray(np.nan_to_num(targets)), xp.asarray(known.astype(np.float32))
    logits, value = network(batch.features)
    policy_loss = -functions.sum(functions.log_softmax(logits + penalty) * policy)
    value_loss = functions.sum((functions.softplus(value) - value * chances) * mask)
    return policy_loss, value_loss, int(known.sum())


def measure(
    weights: Weights, batches: Sequence[Encoded], settings: LearnerSettings, backend: Backend
) -> LossSums:
    """The losses of the model as it would be published: batch norm on its running statistics."""
    sums = np.zeros((2, 2))
    with backend.active(), import_chainer().no_backprop_mode():
        network = ResNet(fold_norms(weights), backend)
        for batch in batches:
            policy, value, valued = _losses(network, batch, settings.search_value_share)
            sums += [[float(policy.array), len(batch.features)], [float(value.array), valued]]
    return sums


class Training:
    """A network and its optimiser's state."""

    def __init__(self, weights: Weights, settings: LearnerSettings, backend: Backend) -> None:
        chainer = import_chainer()
        self._settings, self._backend = settings, backend
        self._link = chainer.Link()
        with backend.active(), self._link.init_scope():
            self._network = ResNet(weights, backend)
            for name, parameter in self._network.parameters().items():
                setattr(self._link, name.replace("/", "_"), parameter)
            # Chainer scales the step by alpha * eta and the decay by eta, so eta is the rate.
            self._optimizer = chainer.optimizers.Adam(alpha=1.0).setup(self._link)
            self._optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(settings.clip_norm))
            for parameter in self._link.params():
                if parameter.ndim > 1:
                    parameter.update_rule.hyperparam.weight_decay_rate = settings.weight_decay

    def step(self, batch: Encoded, rate: float) -> LossSums:
        """Learn from a minibatch. Returns its losses before the update."""
        rows = len(batch.features)
        with self._backend.active():
            policy, value, valued = _losses(self._network, batch, self._settings.search_value_share)
            self._link.cleargrads()
            ((policy + self._settings.value_weight * value) / rows).backward()
            self._optimizer.eta = rate
            self._optimizer.update()
            return np.array([[float(policy.array), rows], [float(value.array), valued]])

    def weights(self) -> Weights:
        with self._backend.active():
            return self._network.weights()

    def moments(self) -> Weights:
        """Adam's running means of each gradient and of its square. Empty before the first step."""
        with self._backend.active():
            return {
                f"{name}/{moment}": self._backend.to_host(array)
                for name, parameter in self._network.parameters().items()
                for moment, array in (parameter.update_rule.state or {}).items()
            }

    def restore_moments(self, moments: Weights, step: int) -> None:
        deserializer, xp = import_chainer().serializers.NpzDeserializer, self._backend.xp
        with self._backend.active():
            for name, parameter in self._network.parameters().items():
                state = {moment: xp.array(moments[f"{name}/{moment}"]) for moment in _MOMENTS}
                parameter.update_rule.serialize(deserializer({"t": np.array(step), **state}))
