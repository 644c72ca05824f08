"""The error that a user can put right."""

import errno
import re

_NO_MEMORY = re.compile(
    "out of memory|OUT_OF_MEMORY|cudaErrorMemoryAllocation|ALLOC(ATION)?_FAILED|can't allocate mem"
    "|Failed to allocate memory"
)
"""As CUDA's driver, its runtime, cuBLAS, cuDNN, PyTorch and ONNX Runtime say it."""


class KifumillError(ValueError):
    """Bad input or an unusable environment.

    The message is one line that names the cause and the fix. The command line prints it with no
    traceback and exits with status 2.
    """


def is_disk_full(error: BaseException) -> bool:
    """Whether the error says that a disk or a quota has no room."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error, or its cause, says that the host or a GPU has no memory left."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def brief(text: str, most: int = 80) -> str:
    """A user's input, cut to fit in a message."""
    return text if len(text) <= most else f"{text[: most - 3]}..."
