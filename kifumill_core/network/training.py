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
_AVERAGED_SHARE = 0.1
"""The average spans at most this share of the steps so far, so that it never lags far."""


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
    """A network, its optimiser's state, and a moving average of its weights."""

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
            self._averages = {name: array.copy() for name, array in self._network.arrays().items()}
            for name, parameter in self._network.parameters().items():
                if not name.endswith(("/b", "/gamma", "/beta")):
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
            self._average()
            return np.array([[float(policy.array), rows], [float(value.array), valued]])

    def _average(self) -> None:
        span = min(self._settings.average_steps, _AVERAGED_SHARE * self._optimizer.t)
        for name, array in self._network.arrays().items():
            if span <= 1:
                self._averages[name][...] = array
            else:
                self._averages[name] += (array - self._averages[name]) / span

    def averaged_weights(self) -> Weights:
        """What a model is made of. Batch norm's statistics are averaged with the rest."""
        with self._backend.active():
            return {name: self._backend.to_host(array) for name, array in self._averages.items()}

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

    def restore(self, moments: Weights, averages: Weights, step: int) -> None:
        deserializer, xp = import_chainer().serializers.NpzDeserializer, self._backend.xp
        self._optimizer.t = step
        with self._backend.active():
            self._averages = {name: xp.array(array) for name, array in averages.items()}
            for name, parameter in self._network.parameters().items():
                state = {moment: xp.array(moments[f"{name}/{moment}"]) for moment in _MOMENTS}
                parameter.update_rule.serialize(deserializer({"t": np.array(step), **state}))
