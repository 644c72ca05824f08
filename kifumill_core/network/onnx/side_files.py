"""Weights that lie outside a model's graph: taken into it, or for a large model left in place.

ONNX's own loader reads every side file first, and it refuses any place outside the model's folder.
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor

from kifumill_core.network.onnx.editing import all_of
from kifumill_core.network.onnx.model_file import LargeModel, WeightFiles, is_large, stamp_of
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_FEWEST_LINKED = 4096
"""A tensor of fewer numbers stays in the graph, where shape inference can read it."""


def is_external(tensor: TensorProto) -> bool:
    """Whether it names another file in any way."""
    return tensor.data_location != TensorProto.DEFAULT or len(tensor.external_data) > 0


def refuse_other_files(model: onnx.ModelProto) -> None:
    """Raise if a tensor at any depth names another file."""
    for tensor in all_of(TensorProto, model):
        if is_external(tensor):
            raise KifumillError(
                f"the model keeps tensor {tensor.name!r} in another file: "
                "save it as a single file, with its weights inside"
            )


def float32_size(model: onnx.ModelProto, path: Path) -> int:
    """The bytes of a model's file and side files, if its weights were all in float32."""
    tensors, folder = list(all_of(TensorProto, model)), path.resolve().parent
    halves = (
        abs(math.prod(each.dims)) for each in tensors if each.data_type == TensorProto.FLOAT16
    )
    return (
        path.stat().st_size + sum(_side_bytes(each, folder) for each in tensors) + 2 * sum(halves)
    )


def inline_side_files(model: onnx.ModelProto, path: Path) -> None:
    """Take every weight into the model, which was read from `path`."""
    for tensor in all_of(TensorProto, model):
        _inline(tensor, path.resolve().parent)


def link_weights(model: onnx.ModelProto, data: bytes, path: Path, size: int) -> LargeModel:
    """Check the large weights one at a time, and leave them where they are. It changes `model`.

    `data` is the file at `path`. Weights inside it are linked too, as those of a file in fp16 are.
    """
    path, digest, cursor = path.resolve(), hashlib.sha256(data), 0
    linked = [each for each in model.graph.initializer if _is_linkable(each)]
    is_large(size - sum(4 * math.prod(each.dims) for each in linked), may_be_large=False)
    names = {_place(each).get("location", path.name) for each in linked}
    files = WeightFiles(path.parent, {name: stamp_of(path.parent / name) for name in names})
    places = []
    for tensor in linked:
        whole, place = TensorProto(), _place(tensor)
        whole.CopyFrom(tensor)
        _inline(whole, path.parent)
        check_weight(whole)
        digest.update(numbers := whole.raw_data)
        if tensor.data_location == TensorProto.EXTERNAL:
            places.append((place["location"], int(place.get("offset", 0)), len(numbers)))
        else:
            cursor = data.index(numbers, cursor)
            places.append((path.name, cursor, len(numbers)))
            cursor += len(numbers)
        for field in ("raw_data", "data_location", "external_data"):
            tensor.ClearField(field)
    inline_side_files(model, path)
    refuse_other_files(model)
    for tensor, where in zip(linked, places, strict=True):
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in zip(("location", "offset", "length"), where, strict=True):
            tensor.external_data.add(key=key, value=str(value))
    digest.update(graph := model.SerializeToString())
    return LargeModel(graph, files, size, digest.hexdigest())


def weight_arrays(graph: onnx.GraphProto, files: WeightFiles | None) -> dict[str, np.ndarray]:
    """A checked graph's weights by name. Linked ones are read-only views of their files."""
    maps = (
        {name: np.memmap(files.folder / name, mode="r") for name in files.stamps} if files else {}
    )
    arrays = {}
    for tensor in graph.initializer:
        if is_external(tensor):
            place, dtype = _place(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
            file, offset = maps[place["location"]], int(place["offset"])
            arrays[tensor.name] = np.ndarray(tuple(tensor.dims), dtype, file, offset)
        else:
            arrays[tensor.name] = numpy_helper.to_array(tensor)
    return arrays


def check_weight(tensor: TensorProto) -> None:
    """A ReLU can hide a NaN from the trial run on one device and pass it on another."""
    try:
        weights = numpy_helper.to_array(tensor)
    except ValueError:
        raise KifumillError(f"tensor {tensor.name!r} is damaged: export it again") from None
    if np.isnan(weights).any():
        raise KifumillError(
            f"the model has NaN in {tensor.name!r}: use one from before it diverged"
        )


def _is_linkable(tensor: TensorProto) -> bool:
    is_raw = tensor.data_location == TensorProto.EXTERNAL or (
        tensor.HasField("raw_data") and not is_external(tensor)
    )
    return is_raw and tensor.data_type in FLOAT_TYPES and math.prod(tensor.dims) >= _FEWEST_LINKED


def _place(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}


def _inline(tensor: TensorProto, folder: Path) -> None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    name = _place(tensor).get("location", "")
    try:
        load_external_data_for_tensor(tensor, str(folder))  # stays in the folder
    except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
        raise KifumillError(
            f"cannot read its weights from {name!r} ({one_line(error)}): "
            "put that file, whole, in the model's folder"
        ) from None
    tensor.ClearField("data_location")  # onnx does this itself only in recent releases
    tensor.ClearField("external_data")


def _side_bytes(tensor: TensorProto, folder: Path) -> int:
    """Without a length, a tensor takes the rest of its file. Loading it reports any fault."""
    place = _place(tensor)
    try:
        rest = (folder / place["location"]).stat().st_size - int(place.get("offset", 0))
        return max(0, min(rest, int(place.get("length", 0)) or rest))
    except (KeyError, OSError, TypeError, ValueError):
        return 0
