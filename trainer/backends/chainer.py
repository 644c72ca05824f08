"""The loss, and AdamW steps on it, in Chainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.chainer.device import ChainerDevice
from kifumill_core.chainer.elementwise import fused
from kifumill_core.chainer.resnet import ResNet
from kifumill_core.chainer.setup import import_chainer
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.model.weights import Weights, fold_norms
from kifumill_core.replay.samples import Encoded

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
    weights: Weights, batches: Sequence[Encoded], settings: LearnerSettings, backend: ChainerDevice
) -> LossSums:
    """The losses of the model as it would be published: batch norm on its running statistics."""
    sums = np.zeros((2, 2))
    with backend.active(), import_chainer().no_backprop_mode():
        network = ResNet(fold_norms(weights), backend)
        for batch in batches:
            policy, value, valued = _losses(network, batch, settings.search_value_share)
            sums += [[float(policy.array), len(batch.features)], [float(value.array), valued]]
    return sums


@fused
def _clip(xp: Any, gradient: Any, squared_norm: Any, limit: Any) -> None:
    gradient *= limit / xp.maximum(xp.sqrt(squared_norm), limit)


@fused
def _move_towards(xp: Any, average: Any, weights: Any, share: Any) -> None:
    average += (weights - average) * share


class Training:
    """A network, its optimiser's state, and a moving average of its weights.

    The weights, their gradient and their average are each one flat array. The optimiser sees two
    parameters: the matrices, which decay, and the vectors, which do not.
    """

    def __init__(self, weights: Weights, settings: LearnerSettings, backend: ChainerDevice) -> None:
        chainer = import_chainer()
        self._settings, self._backend = settings, backend
        link = chainer.Link()
        with backend.active(), link.init_scope():
            self._network = network = ResNet(weights, backend)
            self._layout = layout = network.layout
            self._averages = network.flat.copy()
            self._gradient = backend.xp.zeros(layout.vectors.stop, np.float32)
            link.matrices = chainer.Parameter(network.flat[layout.matrices])
            link.vectors = chainer.Parameter(network.flat[layout.vectors])
            self._parts = (link.matrices, layout.matrices), (link.vectors, layout.vectors)
            for parameter, part in self._parts:
                parameter.grad = self._gradient[part]
            # Chainer scales the step by alpha * eta and the decay by eta, so eta is the rate.
            self._optimizer = chainer.optimizers.Adam(alpha=1.0).setup(link)
            link.matrices.update_rule.hyperparam.weight_decay_rate = settings.weight_decay

    def step(self, batch: Encoded, rate: float) -> Any:
        """Learn from a minibatch, without waiting for a GPU.

        Gives its `LossSums` from before the update, on the device: `read_losses` fetches them.
        """
        rows, xp = len(batch.features), self._backend.xp
        with self._backend.active():
            policy, value, valued = _losses(self._network, batch, self._settings.search_value_share)
            ((policy + self._settings.value_weight * value) / rows).backward()
            self._gather_gradient()
            squared_norm = xp.square(self._gradient).sum(keepdims=True)
            _clip(self._gradient, squared_norm, np.float32(self._settings.clip_norm))
            self._optimizer.eta = rate
            self._optimizer.update()
            self._average()
            losses = xp.asarray(np.array([[0, rows], [0, valued]], np.float32))
            losses[0, 0], losses[1, 0] = policy.array, value.array
            return losses

    def read_losses(self, steps: Sequence[Any]) -> list[LossSums]:
        """What some steps gave, in one transfer. It waits for the last of them to end."""
        with self._backend.active():
            return list(self._backend.to_host(self._backend.xp.stack(steps)).astype(np.float64))

    def _gather_gradient(self) -> None:
        xp, parts = self._backend.xp, []
        for parameter in self._network.parameters().values():
            unused = parameter.grad is None  # as the LSTM is when no sample has a history
            parts.append((xp.zeros_like(parameter.array) if unused else parameter.grad).ravel())
            parameter.cleargrad()
        xp.concatenate(parts, out=self._gradient)

    def _average(self) -> None:
        span = min(self._settings.average_steps, _AVERAGED_SHARE * self._optimizer.t)
        if span <= 1:
            self._averages[...] = self._network.flat
        else:
            _move_towards(self._averages, self._network.flat, np.float32(1 / span))

    def averaged_weights(self) -> Weights:
        """What a model is made of. Batch norm's statistics are averaged with the rest."""
        with self._backend.active():
            return self._layout.split(self._backend.to_host(self._averages))

    def weights(self) -> Weights:
        with self._backend.active():
            return self._network.weights()

    def moments(self) -> Weights:
        """Adam's running means of each gradient and of its square. Empty before the first step."""
        states = [parameter.update_rule.state for parameter, _ in self._parts]
        moments: Weights = {}
        with self._backend.active():
            for moment in _MOMENTS if all(states) else ():
                flat = np.concatenate([self._backend.to_host(state[moment]) for state in states])
                arrays = self._layout.split(flat)
                moments |= {f"{name}/{moment}": array for name, array in arrays.items()}
        return moments

    def restore(self, moments: Weights, averages: Weights, step: int) -> None:
        deserializer, xp = import_chainer().serializers.NpzDeserializer, self._backend.xp
        layout, self._optimizer.t = self._layout, step
        flat = {
            moment: layout.join({name: moments[f"{name}/{moment}"] for name in layout.learned})
            for moment in _MOMENTS
        }
        with self._backend.active():
            self._averages = xp.asarray(layout.join(averages))
            for parameter, part in self._parts:
                state = {moment: xp.array(array[part]) for moment, array in flat.items()}
                parameter.update_rule.serialize(deserializer({"t": np.array(step), **state}))
