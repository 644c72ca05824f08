"""The two forms in which a model is passed around, and their limits. It does not load ONNX.

A model is the bytes of one ONNX file with its weights inside, unless it is too large for that. Only
`read_any_model` makes a `LargeModel`, from a file that the user named. What comes over the network
is bytes, and bytes can never name a file.
"""

import hashlib
import stat
from pathlib import Path

import msgspec

from kifumill_core.system.errors import KifumillError

MAX_MODEL_BYTES = 2_000_000_000
"""Of a model in one piece, with its weights in float32. ONNX cannot hold 2 GiB."""
MAX_LARGE_BYTES = 16_000_000_000
"""Of a `LargeModel`, with its weights in float32."""


class WeightFiles(msgspec.Struct, frozen=True):
    """The files in which a large model's weights stay."""

    folder: Path
    stamps: dict[str, tuple[int, int]]
    """By its name in the folder, each file's `stamp_of` from before it was checked."""

    def check_unchanged(self) -> None:
        """Raise unless the weights are still those that were checked."""
        for name, stamp in self.stamps.items():
            if stamp_of(self.folder / name) != stamp:
                raise KifumillError(
                    f"{self.folder / name} changed while its model was in use: start again"
                )


class LargeModel(msgspec.Struct, frozen=True):
    """A checked model whose weights are mapped from its own files by whoever needs them."""

    graph: bytes
    """An ONNX model in which each large weight has a location, an offset and a length."""
    files: WeightFiles
    size: int
    """In bytes, with its weights in float32."""
    sha256: str
    """Of its file and its weights together."""


Model = bytes | LargeModel


def model_size(model: Model) -> int:
    """In bytes."""
    return model.size if isinstance(model, LargeModel) else len(model)


def model_sha256(model: Model) -> str:
    """It covers the weights, and does not depend on the folder that they are in."""
    return model.sha256 if isinstance(model, LargeModel) else hashlib.sha256(model).hexdigest()


def stamp_of(path: Path) -> tuple[int, int]:
    """A file's size and time, or zeros if it is not there."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return 0, 0
    return status.st_size, status.st_mtime_ns


def check_model_file(path: Path) -> None:
    """What can be said against it before a byte is read. The message leaves out the path."""
    try:
        status = None if "\0" in str(path) else path.stat()
    except OSError as error:
        raise KifumillError(f"{error.strerror}: give an ONNX model file") from None
    if status is None or not stat.S_ISREG(status.st_mode):
        raise KifumillError("not a plain file: give an ONNX model file")
    if status.st_size > MAX_MODEL_BYTES:
        raise KifumillError(
            f"the file has {status.st_size:,} bytes, over the limit of {MAX_MODEL_BYTES:,}: "
            "save the model with its weights in a side file"
        )


def is_large(size: int, may_be_large: bool) -> bool:
    """Whether a model of so many bytes in float32 is a `LargeModel`. Raises if it is too large."""
    over = f"the model has {size:,} bytes in float32, over the limit of"
    if size > MAX_LARGE_BYTES:
        raise KifumillError(f"{over} {MAX_LARGE_BYTES:,}: give a smaller one")
    if size > MAX_MODEL_BYTES and not may_be_large:
        raise KifumillError(
            f"{over} {MAX_MODEL_BYTES:,} for this use: give a smaller one, or use it with relabel, "
            "test, arena, usi, generate or Engine"
        )
    return size > MAX_MODEL_BYTES
