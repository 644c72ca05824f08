"""A `state_dict` in a file. Only tensors and plain data are read, so no code runs from one."""

import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from kifumill_core.network.onnx.trial import read_user_model
from kifumill_core.network.weights import Weights
from kifumill_core.system.errors import KifumillError, is_out_of_memory
from trainer.backends.module_models import state_dict_in

_CHECKPOINT_KEYS = ("model", "state_dict")
"""Where the checkpoints of `dlshogi.train` and of `dlshogi.ptl` keep the weights."""
_WRAPPERS = ("", "model.", "module.", "model.module.")
"""What Lightning, DataParallel and AveragedModel put before each name."""
_COMPILED = "_orig_mod."
_CHAINER_PARTS = {
    "W": "weight",
    "gamma": "weight",
    "b": "bias",
    "beta": "bias",
    "avg_mean": "running_mean",
    "avg_var": "running_var",
    "N": "num_batches_tracked",
}
"""dlshogi's model files are NumPy archives, with the names that Chainer gave."""
_FIX = "give a state_dict that torch.save wrote, or a checkpoint or model file of dlshogi's"


def read_state_dict(path: Path, names: Collection[str]) -> dict[str, Tensor]:
    """The file's weights, less the prefix that keeps most of them from having these `names`."""
    if not path.is_file():
        raise KifumillError(f"there is no file {path}: {_FIX}")
    found = _from_model(path) if path.suffix == ".onnx" else _from_file(path)
    tensors = {name.replace(_COMPILED, ""): tensor for name, tensor in found.items()}
    prefix = max(_WRAPPERS, key=lambda each: sum(each + name in tensors for name in names))
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def write_state_dict(file: BinaryIO, state_dict: Weights) -> None:
    """An array that has several names is stored once, and loads as one tensor."""
    tensors = {id(array): torch.from_numpy(array) for array in state_dict.values()}
    torch.save({name: tensors[id(array)] for name, array in state_dict.items()}, file)


def _from_model(path: Path) -> Mapping[str, Tensor]:
    if (arrays := state_dict_in(read_user_model(path)[0])) is None:
        raise KifumillError(
            f"{path} does not hold a module's tensors by name: {_FIX}, "
            "or leave out network.module to train its own graph"
        )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _from_file(path: Path) -> Mapping[str, Tensor]:
    try:
        saved = _from_arrays(path) or _from_torch(path)
    except Exception as error:  # zipfile, NumPy and PyTorch fail on damage in many ways
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        if unsafe := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise KifumillError(
                f"{path} holds a {unsafe[1]}, and loading that could run code: "
                "save the weights alone, with torch.save(module.state_dict(), FILE)"
            ) from None
        raise KifumillError(f"{path} is damaged, or holds more than weights: {_FIX}") from None
    if isinstance(saved, dict):
        nested = (saved[key] for key in _CHECKPOINT_KEYS if isinstance(saved.get(key), dict))
        saved = next(nested, saved)
        if saved and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in saved.items()):
            return saved
    raise KifumillError(f"{path} holds no state_dict: {_FIX}")


def _from_torch(path: Path) -> object:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True)


def _from_arrays(path: Path) -> dict[str, Tensor]:
    """Empty unless it is a NumPy archive. Both kinds are zip files, and may have any name."""
    if not zipfile.is_zipfile(path):
        return {}
    with np.load(path, allow_pickle=False) as archive:
        if not all(member.endswith(".npy") for member in archive.zip.namelist()):
            return {}
        return {_torch_name(name): torch.from_numpy(archive[name]) for name in archive.files}


def _torch_name(name: str) -> str:
    *layers, part = name.split("/")
    return ".".join([*layers, _CHAINER_PARTS.get(part, part)])
