"""The checks that a model passes before anything runs it, whether it came by file or by network.

ONNX lets a model name other files: any tensor may be external, and vendor operators such as
EPContext load engines and libraries. A model is taken only if it has neither.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor

from kifumill_core.network.onnx.model_file import check_model_file
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    HAND_LAYOUTS,
    HAND_PLANES,
    HISTORY_PLIES,
    POLICY_LABELS,
    VALUE_SLACK,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

INPUTS = ("input1", "input2")
HISTORY = "history"
"""A recurrent model's third input: int32 (rows, HISTORY_PLIES), as in `leaves`."""
OUTPUTS = ("output_policy", "output_value")
LAYOUT = (
    "dlshogi's or AobaZero's layout, in float32: input1 [batch, 62, 9, 9], "
    "input2 [batch, 57, 119 or 86, 9, 9], output_policy [batch, 2187], output_value [batch, 1]"
)
MAX_FIXED_BATCH = 16384
_STANDARD_DOMAINS = ("", "ai.onnx")
_TRIAL_ROWS = 3
_TRIAL_SECONDS = 120.0


class ModelSpec(NamedTuple):
    """What a model declares of its inputs."""

    hand_planes: int
    """The planes of `input2`: 57, 119 with the entering-king planes, or AobaZero's 86."""
    fixed_batch: int | None
    """The only batch size that it takes, or None if it takes any."""
    reads_history: bool = False


class CheckedModel(NamedTuple):
    """A model that has passed every check, with its layout."""

    proto: onnx.ModelProto
    spec: ModelSpec
    session: onnxruntime.InferenceSession
    """In fp32 on the CPU."""


def read_model(path: str | os.PathLike[str]) -> bytes:
    """A user's model file as one checked, self-contained model, with its side files inlined."""
    try:
        check_model_file(Path(path))
        model = _decode(Path(path).read_bytes())
        _inline_side_files(model, Path(path))
        data = model.SerializeToString()
        check_model(data)
    except OSError as error:
        raise KifumillError(f"{path}: {error.strerror}: give an ONNX model file") from None
    except KifumillError as error:
        raise KifumillError(f"{path}: {error}") from None
    return data


def check_model(model: bytes) -> ModelSpec:
    """Refuse a model that names other files, has another layout, or fails a trial run."""
    return admit_model(model).spec


def admit_model(model: bytes, threads: int = 1) -> CheckedModel:
    """`check_model`, for a caller that goes on to run the model."""
    parsed, spec = parse_model(model)
    session = new_session(parsed, threads=threads)
    _trial_run(session, spec)
    return CheckedModel(parsed, spec, session)


def parse_model(data: bytes) -> tuple[onnx.ModelProto, ModelSpec]:
    """All of `check_model` but the trial run. Run what this returns, never the bytes it was given.

    The result has no local functions, and no fields that a newer runtime would see and we do not.
    """
    model = _decode(data)
    model.DiscardUnknownFields()
    for tensor in _all_of(onnx.TensorProto, model):
        if _is_external(tensor):
            raise KifumillError(
                f"the model keeps tensor {tensor.name!r} in another file: "
                "save it as a single file, with its weights inside"
            )
    if model.functions:
        model = _inline_functions(model)
    for node in _all_of(onnx.NodeProto, model):
        if node.domain not in _STANDARD_DOMAINS or not onnx.defs.has(str(node.op_type)):
            raise KifumillError(
                f"the model uses the non-standard operator {node.op_type!r} of domain "
                f"{node.domain!r}: export it with standard ONNX operators only"
            )
    spec = _layout(model.graph)
    _check_weights(model.graph)
    _freeze_weights(model)
    return model, spec


def check_answers(logits: np.ndarray, values: np.ndarray) -> None:
    """Refuse a model whose answers the search could not use."""
    if not (np.isfinite(logits).all() and np.isfinite(values).all()):
        raise KifumillError("the model returns NaN or infinity: use one from before it diverged")
    if values.min() < -VALUE_SLACK or values.max() > 1 + VALUE_SLACK:
        raise KifumillError(
            f"the model's output_value spans {values.min():.3g} to {values.max():.3g}, but a "
            "chance to win from 0 to 1 was expected: export it with the final sigmoid"
        )


def new_session(
    model: onnx.ModelProto | bytes,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    threads: int = 1,
) -> onnxruntime.InferenceSession:
    """An ONNX Runtime session for a parsed model, or one serialised from it.

    It never retries on another provider.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors reach the user as exceptions
    # Left to guess, the runtime would read some ONNX files as its own format, which is unchecked.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = onnxruntime.InferenceSession(
            model if isinstance(model, bytes) else model.SerializeToString(),
            options,
            providers=list(providers),
            read_config_from_model=False,
            enable_fallback=False,
        )
    except Exception as error:  # the runtime's errors share no base class
        raise KifumillError(f"ONNX Runtime cannot load the model: {one_line(error)}") from None
    session.disable_fallback()
    return session


def random_history(rows: int, random: np.random.Generator) -> np.ndarray:
    """Arbitrary moves: none in the first row, and more in each row until it is full."""
    moves = random.integers(1, POLICY_LABELS, (rows, HISTORY_PLIES), np.uint16, endpoint=True)
    return moves * (np.arange(HISTORY_PLIES) < 8 * np.arange(rows)[:, None])


def _decode(data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):
        raise KifumillError(
            "not an ONNX model, or only part of one: export it to ONNX or copy it again"
        )
    return model


def _all_of(kind: type, message: Message) -> Iterator[Any]:
    """Every message of a kind at any depth. Going by reflection, it misses no field."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not isinstance(value, Message):
            for child in value:
                yield from _all_of(kind, child)
        elif message.HasField(field.name):
            yield from _all_of(kind, value)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location != onnx.TensorProto.DEFAULT or len(tensor.external_data) > 0


def _inline_side_files(model: onnx.ModelProto, path: Path) -> None:
    folder, tensors = path.resolve().parent, _all_of(onnx.TensorProto, model)
    external = [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]
    check_model_file(path, sum(_side_bytes(each, folder) for each in external))
    for tensor in external:
        name = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        try:
            load_external_data_for_tensor(tensor, str(folder))  # stays in the folder
        except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
            raise KifumillError(
                f"cannot read its weights from {name!r} ({one_line(error)}): "
                "put that file, whole, in the model's folder"
            ) from None
        tensor.ClearField("data_location")  # onnx does this itself only in recent releases
        tensor.ClearField("external_data")


def _side_bytes(tensor: onnx.TensorProto, folder: Path) -> int:
    """Without a length, a tensor takes the rest of its file. Loading it reports any fault."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    try:
        rest = (folder / place["location"]).stat().st_size - int(place.get("offset", 0))
        return max(0, min(rest, int(place.get("length", 0)) or rest))
    except (KeyError, OSError, TypeError, ValueError):
        return 0


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        onnx.checker.check_model(model)  # refuses functions that call themselves
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise KifumillError(f"the model is invalid ({one_line(error)}): export it again") from None


def _check_weights(graph: onnx.GraphProto) -> None:
    """A ReLU can hide a NaN from the trial run on one device and pass it on another."""
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.FLOAT:
            continue
        try:
            weights = onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise KifumillError(f"tensor {tensor.name!r} is damaged: export it again") from None
        if np.isnan(weights).any():
            raise KifumillError(
                f"the model has NaN in {tensor.name!r}: use one from before it diverged"
            )


def _freeze_weights(model: onnx.ModelProto) -> None:
    """Old exporters list the weights as inputs, which keeps the runtime from optimising them."""
    inputs = [value for value in model.graph.input if value.name in (*INPUTS, HISTORY)]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)


def _shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """None stands for a free dimension."""
    return [d.dim_value if d.dim_value > 0 else None for d in value.type.tensor_type.shape.dim]


def _layout(graph: onnx.GraphProto) -> ModelSpec:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    outputs = {value.name: value for value in graph.output}
    history = inputs.pop(HISTORY, None)
    if set(inputs) != set(INPUTS) or not set(outputs) >= set(OUTPUTS):
        raise _wrong_layout(f"inputs {list(inputs)[:6]} and outputs {list(outputs)[:6]}")
    for value in (*inputs.values(), *(outputs[name] for name in OUTPUTS)):
        if value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            raise _wrong_layout(f"an {value.name} that is not float32")
    board, hands = (_shape(inputs[name]) for name in INPUTS)
    if (
        board[1:] != [BOARD_PLANES, 9, 9]
        or hands[1:] not in [[planes, 9, 9] for planes in HAND_LAYOUTS]
        or board[0] != hands[0]
    ):
        raise _wrong_layout(f"input1 {board} and input2 {hands}".replace("None", "batch"))
    if (board[0] or 0) > MAX_FIXED_BATCH:
        raise KifumillError(
            f"the model's batch size is fixed at {board[0]}: export it with a free one, "
            f"or at most {MAX_FIXED_BATCH}"
        )
    if history and (
        history.type.tensor_type.elem_type != onnx.TensorProto.INT32
        or _shape(history) != [board[0], HISTORY_PLIES]
    ):
        raise KifumillError(f"the model's {HISTORY} must be int32 [batch, {HISTORY_PLIES}]")
    return ModelSpec(hands[1] or HAND_PLANES, board[0], history is not None)


def _wrong_layout(found: str) -> KifumillError:
    return KifumillError(f"the model has {found}; expected {LAYOUT}")


def _trial_run(session: onnxruntime.InferenceSession, spec: ModelSpec) -> None:
    """Run random planes about as sparse as real ones, so that no kernel need be compiled."""
    rows = spec.fixed_batch or _TRIAL_ROWS
    random = np.random.default_rng(0)
    board = random.random((rows, BOARD_PLANES, 9, 9), np.float32) < 0.05
    hands = np.tile(random.random((rows, spec.hand_planes, 1, 1)) < 0.1, (9, 9))
    inputs: dict[str, np.ndarray] = {
        "input1": board.astype(np.float32),
        "input2": hands.astype(np.float32),
    }
    if spec.reads_history:
        inputs[HISTORY] = random_history(rows, random).astype(np.int32)
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    watchdog = threading.Timer(_TRIAL_SECONDS, setattr, (options, "terminate", True))
    watchdog.daemon = True
    watchdog.start()
    try:
        logits, values = session.run(OUTPUTS, inputs, options)
    except Exception as error:  # the runtime's errors share no base class
        cause = "it never ends" if options.terminate else one_line(error)
        raise KifumillError(
            f"the model fails on a batch of {rows} ({cause}): export it again"
        ) from None
    finally:
        watchdog.cancel()
    if logits.shape != (rows, POLICY_LABELS) or values.shape != (rows, 1):
        raise _wrong_layout(
            f"output_policy {list(logits.shape)} and output_value {list(values.shape)} "
            f"for a batch of {rows}"
        )
    check_answers(logits, values)
