"""What can be said against a model's file before ONNX is loaded or a byte is read."""

import stat
from pathlib import Path

from kifumill_core.system.errors import KifumillError

MAX_MODEL_BYTES = 2_000_000_000
"""With its side files. ONNX cannot hold 2 GiB in one piece."""


def check_model_file(path: Path, side_bytes: int = 0) -> None:
    """The message leaves the path to the caller."""
    try:
        status = None if "\0" in str(path) else path.stat()
    except OSError as error:
        raise KifumillError(f"{error.strerror}: give an ONNX model file") from None
    if status is None or not stat.S_ISREG(status.st_mode):
        raise KifumillError("not a plain file: give an ONNX model file")
    if (size := status.st_size + side_bytes) > MAX_MODEL_BYTES:
        raise KifumillError(
            f"the model has {size:,} bytes, over the limit of {MAX_MODEL_BYTES:,}: "
            "give a smaller one"
        )
