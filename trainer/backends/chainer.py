"""The learner's back end in Chainer, on NumPy or CuPy."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.chainer.device import ChainerDevice
from kifumill_core.network.chainer.elementwise import fused
from kifumill_core.network.chainer.resnet import ResNet
from kifumill_core.network.chainer.setup import import_chainer
from kifumill_core.network.description import HEADS
from kifumill_core.network.encoded import Encoded
from kifumill_core.network.layers import Head, SoftmaxLoss
from kifumill_core.network.weights import Weights, fold_norms
from trainer.backends.muon import muon_groups, muon_step
from trainer.backends.protocol import ILLEGAL_LOGIT, MOMENTS, Answers, LossSums, State, no_losses
from trainer.backends.schedule import average_share
from trainer.backends.splitting import own_share


@fused
def _clip(xp: Any, gradient: Any, squared_norm: Any, limit: Any) -> None:
    gradient *= limit / xp.maximum(xp.sqrt(squared_norm), limit)


@fused
def _move_towards(xp: Any, average: Any, weights: Any, share: Any) -> None:
    average += (weights - average) * share


class ChainerFramework:
    """A `Framework`. On a GPU its memory is CuPy's pool."""

    def __init__(self, settings: LearnerSettings, device: ChainerDevice) -> None:
        self._settings, self._device = settings, device
        self.description, self.on_gpu = device.description, device.gpu >= 0

    def start(self, state: State) -> "ChainerTraining":
        return ChainerTraining(self._settings, self._device, state)

    @contextmanager
    def within_own_share(self) -> Iterator[None]:
        if not self.on_gpu:
            yield
            return
        cupy = self._device.xp
        with self._device.active():
            pool, (free, _) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
            share, users_limit = own_share(pool.total_bytes() + free), pool.get_limit()  # 0: none
            pool.set_limit(min(share, users_limit or share))
            try:
                yield
            finally:
                pool.set_limit(users_limit)

    def release_memory(self) -> None:
        if self.on_gpu:
            with self._device.active():
                self._device.xp.get_default_memory_pool().free_all_blocks()


class ChainerTraining:
    """A `Training` whose weights, gradient and average are each one flat array.

    The optimiser sees two parameters: the matrices, which decay, and the vectors, which do not.
    """

    def __init__(self, settings: LearnerSettings, device: ChainerDevice, state: State) -> None:
        self._settings, self._device = settings, device
        chainer, xp = import_chainer(), self._device.xp
        link = chainer.Link()
        with self._device.active(), link.init_scope():
            self._network = network = ResNet(state.weights, self._device)
            self._layout = layout = network.layout
            self._averages = xp.asarray(layout.join(state.averages))
            self._gradient = xp.zeros(layout.vectors.stop, np.float32)
            self._statistics = network.flat[layout.vectors.stop :]
            link.matrices = chainer.Parameter(network.flat[layout.matrices])
            link.vectors = chainer.Parameter(network.flat[layout.vectors])
            self._parts = (link.matrices, layout.matrices), (link.vectors, layout.vectors)
            for parameter, part in self._parts:
                parameter.grad = self._gradient[part]
            # Chainer scales the step by alpha * eta and the decay by eta, so eta is the rate.
            self._optimizer = chainer.optimizers.Adam(alpha=1.0).setup(link)
            link.matrices.update_rule.hyperparam.weight_decay_rate = self._settings.weight_decay
            self._optimizer.t = state.step
            self._restore_moments(state)
        self._muon_groups = muon_groups(state)

    def find_gradient(self, pieces: Sequence[Encoded]) -> Any:
        xp, rows = self._device.xp, sum(piece.rows for piece in pieces)
        with self._device.active():
            before = self._statistics.copy()
            try:
                sums = self._add_gradient(pieces[0], rows)
                if len(pieces) > 1:
                    moved = self._statistics.copy()
                    for piece in pieces[1:]:
                        self._statistics[...] = before
                        sums += self._add_gradient(piece, rows)
                        moved += self._statistics
                    xp.divide(moved, np.float32(len(pieces)), out=self._statistics)
                self._gather_gradient()
                squared_norm = xp.square(self._gradient).sum(keepdims=True)
                _clip(self._gradient, squared_norm, np.float32(self._settings.clip_norm))
            except Exception:
                self._statistics[...] = before
                raise
            finally:
                for parameter in self._network.parameters().values():
                    parameter.cleargrad()
            return sums

    def update(self, rate: float) -> None:
        with self._device.active():
            self._optimizer.eta = rate
            before = [self._stack(self._network.flat, group) for group in self._muon_groups]
            self._optimizer.update()
            for group, weights in zip(self._muon_groups, before, strict=True):
                self._take_muon_step(group, weights, rate)
            self._average()

    def read_losses(self, steps: Sequence[Any]) -> list[LossSums]:
        with self._device.active():
            return list(self._device.to_host(self._device.xp.stack(steps)).astype(np.float64))

    def measure(self, weights: Weights, minibatches: Sequence[Encoded]) -> LossSums:
        sums = no_losses()
        with self._device.active(), import_chainer().no_backprop_mode():
            network = ResNet(fold_norms(weights), self._device)
            for minibatch in minibatches:
                sums += self._device.to_host(self._sums(*self._losses(network, minibatch)))
        return sums

    def answer(self, weights: Weights, minibatches: Sequence[Encoded]) -> Iterator[Answers]:
        device, chainer = self._device, import_chainer()
        with device.active():
            network = ResNet(fold_norms(weights), device)
        for minibatch in minibatches:
            with device.active(), chainer.no_backprop_mode():
                legal, heads = (
                    device.xp.asarray(minibatch.legal_indices),
                    network(minibatch.features),
                )
                chances = chainer.functions.sigmoid(heads["value"]).array.ravel()
                answers = device.to_host(heads["policy"].array.take(legal)), device.to_host(chances)
            yield answers

    def state(self) -> State:
        rules = [parameter.update_rule.state for parameter, _ in self._parts]
        to_host, split = self._device.to_host, self._layout.split
        moments: Weights = {}
        with self._device.active():
            for moment in MOMENTS if self._optimizer.t else ():
                arrays = split(np.concatenate([to_host(rule[moment]) for rule in rules]))
                moments |= {f"{name}/{moment}": array for name, array in arrays.items()}
            averages = split(to_host(self._averages))
            return State(self._optimizer.t, self._network.weights(), moments, averages)

    def _add_gradient(self, piece: Encoded, minibatch_rows: int) -> Any:
        """Gives its losses. Its activations are freed on return, before the next piece's."""
        losses, counts = self._losses(self._network, piece)
        (self._weighted_sum(losses) / minibatch_rows).backward()
        return self._sums(losses, counts)

    def _losses(self, network: ResNet, minibatch: Encoded) -> tuple[dict[Head, Any], LossSums]:
        """Each head's summed loss on the device, and on the host the counts of their targets."""
        counts, formulas = no_losses(), {}
        # Uploads come first: one made after the forward pass would wait for the device.
        for head, _ in network.description.outputs:
            formulas[head], counts[HEADS.index(head), 1] = self._formula(head, minibatch)
        logits = network(minibatch.features)
        return {head: formula(logits[head.name]) for head, formula in formulas.items()}, counts

    def _formula(self, head: Head, minibatch: Encoded) -> tuple[Callable[[Any], Any], int]:
        """A function from the head's logits to its summed loss, and the count of its targets."""
        functions, xp = import_chainer().functions, self._device.xp
        if isinstance(head.loss, SoftmaxLoss):
            choices = head.loss.target(minibatch, self._settings)
            count = choices.target_count
            if self._device.compiled:
                from kifumill_core.network.chainer.sparse_loss import SparseCrossEntropy

                return lambda x: SparseCrossEntropy(choices).apply((x,))[0], count
            wanted = choices.probabilities(xp)
            penalty = (~choices.allowed(xp)).astype(np.float32) * ILLEGAL_LOGIT
            return lambda x: -functions.sum(functions.log_softmax(x + penalty) * wanted), count
        targets = head.loss.target(minibatch, self._settings).reshape(minibatch.rows, -1)
        known = ~np.isnan(targets)
        chances, mask = xp.asarray(np.nan_to_num(targets)), xp.asarray(known.astype(np.float32))
        return lambda x: functions.sum((functions.softplus(x) - x * chances) * mask), known.sum()

    def _weighted_sum(self, losses: dict[Head, Any]) -> Any:
        weighted = [(head.weight(self._settings), loss) for head, loss in losses.items()]
        terms = (loss if weight == 1 else weight * loss for weight, loss in weighted)
        return functools.reduce(operator.add, terms)

    def _sums(self, losses: dict[Head, Any], counts: LossSums) -> Any:
        sums = self._device.xp.asarray(counts.astype(np.float32))
        for head, loss in losses.items():
            sums[HEADS.index(head), 0] = loss.array
        return sums

    def _gather_gradient(self) -> None:
        xp, parts = self._device.xp, []
        for parameter in self._network.parameters().values():
            unused = parameter.grad is None  # as the LSTM is when no sample has a history
            parts.append((xp.zeros_like(parameter.array) if unused else parameter.grad).ravel())
        xp.concatenate(parts, out=self._gradient)

    def _stack(self, flat: Any, names: list[str]) -> Any:
        arrays = [self._layout.view(flat, name) for name in names]
        return self._device.xp.stack(arrays).reshape(len(names), -1, arrays[0].shape[-1])

    def _take_muon_step(self, names: list[str], before: Any, rate: float) -> None:
        moments = self._parts[0][0].update_rule.state["m"]
        momentum, gradient = self._stack(moments, names), self._stack(self._gradient, names)
        after = muon_step(before, momentum, gradient, rate, self._settings.weight_decay)
        for name, matrix in zip(names, after, strict=True):
            weight = self._layout.view(self._network.flat, name)
            weight[...] = matrix.reshape(weight.shape)

    def _average(self) -> None:
        if (share := average_share(self._settings, self._optimizer.t)) == 1:
            self._averages[...] = self._network.flat
        else:
            _move_towards(self._averages, self._network.flat, np.float32(share))

    def _restore_moments(self, state: State) -> None:
        """Zeros are placed too, so that the first step needs no less memory than the rest."""
        deserializer, layout = import_chainer().serializers.NpzDeserializer, self._layout
        flat = {
            moment: layout.join(
                {name: state.moments[f"{name}/{moment}"] for name in layout.learned}
            )
            if state.moments
            else np.zeros(layout.vectors.stop, np.float32)
            for moment in MOMENTS
        }
        for parameter, part in self._parts:
            arrays = {moment: self._device.xp.array(array[part]) for moment, array in flat.items()}
            parameter.update_rule.serialize(deserializer({"t": np.array(state.step), **arrays}))
