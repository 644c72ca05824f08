"""The ONNX models of a user's PyTorch module. Each holds the module's whole `state_dict`.

So weights come back from any model exactly, and without the module's code. Nothing is folded: the
tensor `NAME` is the initializer `module.NAME`. Tensors that play does not read, such as batch
norm's counters, lie in the model's `training_info`, which runtimes pass over. The metadata
`kifumill.state_dict` lists the names. A *graph* is such a model with the weights' data left out.
"""

import os
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from kifumill_core.network.onnx.feeding import input_batches
from kifumill_core.network.onnx.intake import INPUTS, OUTPUTS, admit_model
from kifumill_core.network.onnx.trial import CHILD_BYTES
from kifumill_core.network.weights import Weights
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.process import ask_child, serve
from kifumill_core.system.versioned_json import decode_stored

NAMES_FORMAT = 1
PREFIX = "module."
TOLERANCE = 1e-3
"""The largest `disagreement` that is put down to rounding."""
_METADATA_KEY = "kifumill.state_dict"
_TRIAL_ROWS = 8
_MOST_SECONDS = 600.0
_NICENESS = 10


class _Names(msgspec.Struct):
    format: int
    names: dict[str, str]
    """For each name of the `state_dict`, in order, the first name of the same tensor."""


def module_graph(
    exported: bytes, names: Mapping[str, str], weights: Weights, constants: Weights
) -> bytes:
    """The graph of an export that takes the module's tensors as inputs.

    `names` is as in `_Names`. Unlike `weights`, the `constants` are the same in every model.
    """
    model = onnx.load_model_from_string(exported)
    read = {each.name for each in model.graph.input}
    inputs = [each for each in model.graph.input if each.name in INPUTS]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    unread = model.training_info.add().algorithm
    unread.name = "unread"
    for name, array in (weights | constants).items():
        tensor = numpy_helper.from_array(array, PREFIX + name)
        if name in weights:
            tensor.ClearField("raw_data")
        (model.graph if tensor.name in read else unread).initializer.append(tensor)
    listing = msgspec.json.encode(_Names(NAMES_FORMAT, dict(names))).decode()
    model.metadata_props.add(key=_METADATA_KEY, value=listing)
    return model.SerializeToString()


def module_model(graph: bytes, weights: Weights) -> bytes:
    """A model file with this graph and these weights."""
    model = onnx.load_model_from_string(graph)
    for name, tensor in _tensors(model):
        if name in weights:
            tensor.raw_data = weights[name].tobytes()
    return model.SerializeToString()


def state_dict_in(model: bytes) -> Weights | None:
    """Tied weights are one array under each of their names. None if no module made the model."""
    parsed = onnx.load_model_from_string(model)
    metadata = {each.key: each.value for each in parsed.metadata_props}
    if _METADATA_KEY not in metadata:
        return None
    names = decode_stored(metadata[_METADATA_KEY], _Names, NAMES_FORMAT, "the model").names
    arrays = {name: np.array(numpy_helper.to_array(tensor)) for name, tensor in _tensors(parsed)}
    if not arrays.keys() >= set(names.values()):  # it has since been trained as a plain ONNX graph
        return None
    return {name: arrays[first] for name, first in names.items()}


def weights_in(model: bytes, graph: bytes, like: Weights) -> Weights | None:
    """The model's weights, if it is of the network that has this graph and weights `like` these."""
    found = state_dict_in(model) or {}
    weights = {name: found[name] for name in like if name in found}
    if layout_difference(weights, like):
        return None
    gap = disagreement(model_answers(module_model(graph, weights)), model_answers(model))
    return weights if gap <= TOLERANCE else None


def layout_difference(found: Weights, wanted: Weights) -> str:
    """The first way in which the names, shapes or types of `found` are not those of `wanted`."""
    for name in wanted | found:
        if name not in found or name not in wanted:
            return f"{'has a new' if name in found else 'has no'} tensor {name!r}"
        has, had = (f"{each[name].dtype} {list(each[name].shape)}" for each in (found, wanted))
        if has != had:
            return f"has {name!r} as {has}, not {had}"
    return ""


def trial_features() -> np.ndarray:
    """The packed positions on which models and modules are compared."""
    return sample_leaves(_TRIAL_ROWS).features


def model_answers(model: bytes, beside_work: bool = False) -> np.ndarray:
    """(rows, 2188): the policy's logits, then the chance to win, for `trial_features`.

    `beside_work`, a child loads a large model, since that holds the GIL.
    """
    if beside_work and len(model) > CHILD_BYTES:
        return np.array(ask_child(__name__, None, model, list[list[float]], seconds=_MOST_SECONDS))
    checked, features = admit_model(model), trial_features()
    batches = input_batches(checked.spec, features)
    answers = [np.hstack(checked.session.run(OUTPUTS, inputs)) for inputs in batches]
    return np.vstack(answers)[: len(features)]


def disagreement(answers: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference of two `model_answers`. Large logits count relative to the largest."""
    gaps = np.abs(answers - expected)
    gaps[:, :-1] /= max(1, np.abs(expected[:, :-1]).max())
    return float(gaps.max())


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for graph in (model.graph, *(each.algorithm for each in model.training_info)):
        for tensor in graph.initializer:
            if tensor.name.startswith(PREFIX):
                yield tensor.name.removeprefix(PREFIX), tensor


def _answer_for_parent(_: None, model: bytes) -> list[list[float]]:
    os.nice(_NICENESS)  # the work beside it comes first
    return model_answers(model).tolist()


if __name__ == "__main__":
    serve(type(None), _answer_for_parent)
