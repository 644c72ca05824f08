"""The checks that a model passes before anything runs it, whether it came by file or by network.

ONNX lets a model name other files: any tensor may be external, and vendor operators such as
EPContext load engines and libraries. A model is taken only if it has neither. Only a
`LargeModel` names files, and those were checked when it was made.
"""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError

from kifumill_core.network.onnx.editing import all_of
from kifumill_core.network.onnx.model_file import (
    LargeModel,
    Model,
    WeightFiles,
    check_model_file,
    is_large,
)
from kifumill_core.network.onnx.side_files import (
    FLOAT_TYPES,
    check_weight,
    float32_size,
    inline_side_files,
    is_external,
    link_weights,
    refuse_other_files,
)
from kifumill_core.network.onnx.widening import widen
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    HAND_LAYOUTS,
    HAND_PLANES,
    HISTORY_PLIES,
    POLICY_LABELS,
    VALUE_SLACK,
)
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

INPUTS = ("input1", "input2")
HISTORY = "history"
"""A recurrent model's third input: int32 (rows, HISTORY_PLIES), as in `leaves`."""
OUTPUTS = ("output_policy", "output_value")
LAYOUT = (
    "dlshogi's or AobaZero's layout: input1 [batch, 62, 9, 9], "
    "input2 [batch, 57, 119 or 86, 9, 9], output_policy [batch, 2187], output_value [batch, 1]"
)
MAX_FIXED_BATCH = 16384
_STANDARD_DOMAINS = ("", "ai.onnx")
_CPU_ONLY = ("CPUExecutionProvider",)
_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"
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
    files: WeightFiles | None = None
    """Where the large weights are, if they are not in `proto`."""


def read_model(path: str | os.PathLike[str]) -> bytes:
    """A user's model file as one checked, self-contained model, with its side files inlined."""
    model = read_any_model(Path(path), may_be_large=False)
    assert isinstance(model, bytes)
    return model


def read_any_model(path: Path, may_be_large: bool = True) -> Model:
    """As `read_model`, but a model that is too large for one piece keeps its weights on disk."""
    try:
        check_model_file(path)
        model = _with_weights(path, may_be_large)
        check_model(model)
    except OSError as error:
        raise KifumillError(f"{path}: {error.strerror}: give an ONNX model file") from None
    except KifumillError as error:
        raise KifumillError(f"{path}: {error}") from None
    return model


def _with_weights(path: Path, may_be_large: bool) -> Model:
    proto = _decode(data := path.read_bytes())
    if is_large(size := float32_size(proto, path), may_be_large):
        return link_weights(proto, data, path, size)
    inline_side_files(proto, path)
    return proto.SerializeToString()


def check_model(model: Model) -> ModelSpec:
    """Refuse a model that names other files, has another layout, or fails a trial run."""
    return admit_model(model).spec


def admit_model(model: Model, threads: int = 1) -> CheckedModel:
    """`check_model`, for a caller that goes on to run the model. A large one takes every core."""
    parsed, spec = parse_model(model)
    files = model.files if isinstance(model, LargeModel) else None
    session = new_session(parsed, threads=usable_cores() if files else threads, files=files)
    _trial_run(session, spec)
    return CheckedModel(parsed, spec, session, files)


def parse_model(data: Model) -> tuple[onnx.ModelProto, ModelSpec]:
    """All of `check_model` but the trial run. Run what this returns, never the bytes it was given.

    The result is in float32. It has no local functions, and no fields that a newer runtime would
    see and we do not.
    """
    model = _decode(data.graph if isinstance(data, LargeModel) else data)
    model.DiscardUnknownFields()
    if isinstance(data, LargeModel):
        data.files.check_unchanged()
    else:
        refuse_other_files(model)
    if model.functions:
        model = _inline_functions(model)
    for node in all_of(onnx.NodeProto, model):
        if node.domain not in _STANDARD_DOMAINS or not onnx.defs.has(str(node.op_type)):
            raise KifumillError(
                f"the model uses the non-standard operator {node.op_type!r} of domain "
                f"{node.domain!r}: export it with standard ONNX operators only"
            )
    spec = _layout(model.graph)
    _freeze_weights(model)
    try:
        widen(model)
    except UnicodeError:
        raise KifumillError(
            "the names of the model's tensors are damaged: export it again"
        ) from None
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and not is_external(tensor):
            check_weight(tensor)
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
    providers: Sequence[Any] = _CPU_ONLY,
    threads: int = 1,
    files: WeightFiles | None = None,
    as_written: bool = False,
) -> onnxruntime.InferenceSession:
    """An ONNX Runtime session for a parsed model, or one serialised from it.

    It never retries on another provider. `as_written`, it does not optimise the graph. On the CPU a
    large model always runs so, straight from its `files`, as optimising would copy every weight.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors reach the user as exceptions
    # Left to guess, the runtime would read some ONNX files as its own format, which is unchecked.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if as_written or (files and providers == _CPU_ONLY):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        if files:
            options.add_session_config_entry(_FOLDER_OPTION, str(files.folder))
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


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        onnx.checker.check_model(model)  # refuses functions that call themselves
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise KifumillError(f"the model is invalid ({one_line(error)}): export it again") from None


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
        if value.type.tensor_type.elem_type not in FLOAT_TYPES:
            raise _wrong_layout(f"an {value.name} that is not float32 or float16")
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
