"""The user's own `nn.Module`, as `network.module` names it: made, tried, exported and checked.

Its code is imported once, so an edit to the file changes no live learner. Its weights go by their
names in its `state_dict`, a tied one by its first.
"""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.torch.planes import unpack_inputs
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.leaves import ENTERING_KING_HAND_PLANES, HAND_PLANES, POLICY_LABELS
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line
from trainer.backends.module_models import (
    TOLERANCE,
    disagreement,
    model_answers,
    module_graph,
    module_model,
    state_dict_in,
    trial_features,
)
from trainer.backends.torch.device import to_host
from trainer.backends.torch.module_export import Playing, traced
from trainer.backends.torch.module_files import read_state_dict
from trainer.backends.torch.module_import import blamed_on, import_factory

MOST_BYTES = 2_000_000_000
"""Of weights. A model is published as one file, and ONNX cannot hold 2 GiB in one."""
_TRACED_ROWS = 3
"""Not the number of `trial_features`, so that a batch size which the trace has fixed is found."""
_JITTER = 0.02
_TRACEABLE = "let forward use only tensor operations, with no branch on their values or batch size"


class UserModule:
    """Raises KifumillError unless the module can be made, and takes and gives what dlshogi's do.

    It keeps one instance on the CPU, which one thread at a time may use.
    """

    def __init__(self, network: NetworkSettings) -> None:
        self.name, self.seed = network.module, network.seed
        self._arguments = network.module_arguments
        self._hand_planes = ENTERING_KING_HAND_PLANES if network.entering_king else HAND_PLANES
        self._factory = import_factory(self.name)
        self._own, other = self.new_instance(), self.new_instance()
        if other is self._own:
            raise self._refusal("gives the same module at every call", "make a new one each time")
        self._names, self._paths = self._find_tensors()
        buffers = {name: each for name, each in self.tensors(other).items() if _is_buffer(each)}
        masks = [name for name, buffer in buffers.items() if buffer.isinf().any()]
        self._constants = {name: to_host(buffers[name]) for name in masks}
        """Buffers with infinities, such as masks. As weights they would look like divergence."""
        self._paths = {name: path for name, path in self._paths.items() if name not in masks}
        self.undecayed = self._find_undecayed(other)
        """The parameters that weight decay leaves alone."""

    def new_instance(self) -> nn.Module:
        """In float32 on the CPU, in training mode, with the same weights each time."""
        with self._seeded():
            with blamed_on(self.name, "cannot be made", "check network.module_arguments"):
                module = self._factory(*self._arguments)
            if not isinstance(module, nn.Module):
                raise self._refusal(f"gives a {type(module).__name__}", "return an nn.Module")
            module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
            with torch.no_grad():  # a lazy layer gets its weights in the first pass
                self.logits(module.cpu().float().eval(), self._features(_TRACED_ROWS))
        module.train()
        return module

    def tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """An instance's weights as they are now: its forward pass may replace a buffer."""
        return {name: operator.attrgetter(path)(module) for name, path in self._paths.items()}

    def load(self, module: nn.Module, weights: Weights) -> None:
        """Give an instance these weights."""
        with torch.no_grad():
            for name, tensor in self.tensors(module).items():
                tensor.copy_(torch.from_numpy(weights[name]))

    def logits(self, module: nn.Module, features: Tensor) -> dict[str, Tensor]:
        """An instance's policy and value for packed features, on their device."""
        inputs, rows = self._inputs(features), len(features)
        shapes = " and ".join(str(list(each.shape)) for each in inputs)
        fix = "correct it, or set network.entering_king to whether input2 has 119 planes or 57"
        with blamed_on(self.name, f"fails on inputs of {shapes}", fix):
            outputs = module(*inputs)
        found = _shapes(outputs)
        if found not in ([[rows, POLICY_LABELS], [rows, 1]], [[rows, POLICY_LABELS], [rows]]):
            raise self._refusal(
                f"gives {found} for a batch of {rows}",
                f"return the policy's logits [batch, {POLICY_LABELS}] and the value's [batch, 1]",
            )
        return {"policy": outputs[0], "value": outputs[1].reshape(rows, 1)}

    def backward_pass(self) -> AbstractContextManager[None]:
        """Within it, an error is put down to the module's gradient."""
        return blamed_on(self.name, "fails in its backward pass", "correct it")

    def first_weights(self, path: Path | None = None) -> Weights:
        """Those that the module is made with, or those of a `state_dict`'s or checkpoint's file."""
        module = self.new_instance()
        if path:
            state_dict = read_state_dict(path, self._names)
            try:
                module.load_state_dict(state_dict)
            except RuntimeError as error:
                raise KifumillError(
                    f"{path} does not fit network.module {self.name} ({one_line(error)}): "
                    "give the module and the network.module_arguments that it was trained with"
                ) from None
        weights = {name: to_host(tensor) for name, tensor in self.tensors(module).items()}
        if bad := next((name for name in weights if not np.isfinite(weights[name]).all()), None):
            raise KifumillError(
                f"{path or self.name} has NaN or infinity in {bad!r}: start from finite weights"
            )
        return weights

    def graph(self, weights: Weights) -> bytes:
        """Export it, once for all its models. Raises KifumillError if those would be wrong.

        The check uses other weights than the trace did, to find any that the trace has fixed.
        """
        if (size := sum(array.nbytes for array in weights.values())) > MOST_BYTES:
            fault = f"has {size:,} bytes of weights, over the limit of {MOST_BYTES:,}"
            raise self._refusal(fault, "make it smaller")
        self._play_with(weights)
        with blamed_on(self.name, "cannot be exported to ONNX", _TRACEABLE):
            exported = traced(self._own, self._inputs(self._features(_TRACED_ROWS)))
            graph = module_graph(exported, self._names, weights, self._constants)
            self.check(module_model(graph, self._jittered(weights)))
        return graph

    def check(self, model: bytes, beside_work: bool = False) -> None:
        """Raise KifumillError unless the module, given the model's weights, answers as it does."""
        weights = state_dict_in(model)
        assert weights is not None
        self._play_with(weights)
        with torch.no_grad():
            expected = torch.hstack(Playing(self._own)(*self._inputs(self._features())))
        gap = disagreement(model_answers(model, beside_work), expected.numpy())
        if not gap <= TOLERANCE:
            raise KifumillError(f"the model's answers differ from the module's by {gap:.2g}")

    def _play_with(self, weights: Weights) -> None:
        """Some layers, such as LoRA's, prepare for play when they leave training mode."""
        self._own.train()
        self.load(self._own, weights)
        self._own.eval()

    def _jittered(self, weights: Weights) -> Weights:
        rng, moved = np.random.default_rng(0), dict(weights)
        for name, tensor in self.tensors(self._own).items():
            if tensor.requires_grad:
                array = weights[name]
                noise = rng.standard_normal(array.shape, np.float32)
                moved[name] = array + _JITTER * noise * (np.abs(array) if array.any() else 1)
        return moved

    def _find_tensors(self) -> tuple[dict[str, str], dict[str, str]]:
        """For each name of the `state_dict` its first name, and for that the tensor's attribute."""
        module = self._own
        held = {
            id(each): path for path, each in (*module.named_parameters(), *module.named_buffers())
        }
        names, first_names = {}, dict[int, str]()
        for name, tensor in module.state_dict(keep_vars=True).items():
            if id(tensor) not in held:
                fault = f"has {name!r} in its state_dict, which is no parameter or buffer"
                raise self._refusal(fault, "register it as a buffer")
            names[name] = first_names.setdefault(id(tensor), name)
        return names, {name: held[identity] for identity, name in first_names.items()}

    def _find_undecayed(self, module: nn.Module) -> set[str]:
        """Vectors, what the module's `no_weight_decay()` names, and what no gradient reaches.

        It also tries the backward pass. The one in evaluation mode skips no layer at random.
        """
        if not any(each.requires_grad for each in module.parameters()):
            raise self._refusal("has no parameter to learn", "leave requires_grad on for some")
        for training in (True, False):
            module.train(training)
            with self._seeded():
                policy, value = self.logits(module, self._features()).values()
            with self.backward_pass():
                (policy.sum() + value.sum()).backward()
        if _is_sigmoid(value):
            raise self._refusal("gives its value through a sigmoid", "return the value's logit")
        with blamed_on(self.name, "fails in no_weight_decay()", "return parameters' names"):
            named = set(getattr(module, "no_weight_decay", set)())
        tensors = self.tensors(module).items()
        return named | {name for name, each in tensors if each.ndim < 2 or each.grad is None}

    def _inputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Laid out plainly in memory, as dlshogi's loader has them: modules call `view`."""
        board, hands, _ = unpack_inputs(features, self._hand_planes)
        planes = hands[:, :, None, None].expand(-1, -1, 9, 9)
        return board.contiguous().float(), planes.contiguous().float()

    def _features(self, rows: int | None = None) -> Tensor:
        return torch.from_numpy(trial_features()[:rows])

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            yield

    def _refusal(self, fault: str, fix: str) -> KifumillError:
        return KifumillError(f"network.module {self.name} {fault}: {fix}")


def _is_buffer(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter)


def _is_sigmoid(value: Tensor) -> bool:
    """Whether a sigmoid made it, but for changes of shape."""
    step = value.grad_fn
    while step and step.name().startswith(("View", "Reshape", "Squeeze", "Unsqueeze")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def _shapes(outputs: object) -> object:
    if isinstance(outputs, tuple | list):
        return [_shapes(each) for each in outputs]
    return list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
