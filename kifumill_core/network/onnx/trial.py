"""Checks a user's model in a child process, since a model can crash the runtime that tries it."""

import os
from pathlib import Path

import msgspec

from kifumill_core.network.onnx.model_file import check_model_file
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256
from kifumill_core.system.process import ChildCrashError, ChildTimeoutError, ask_child, serve
from kifumill_core.system.text import as_text

_MOST_SECONDS = 600.0
_NICENESS = 10
CHILD_BYTES = 2 << 20
"""A smaller model is handled in less time than a child process takes to start."""


class Source(msgspec.Struct, frozen=True):
    """The file that a user's model came from."""

    name: str
    sha256: str
    """As `sha256sum` gives it. Side files are not covered."""


def read_user_model(path: Path) -> tuple[bytes, Source]:
    """`read_model`, for a process that must outlive a bad model."""
    try:
        check_model_file(path)
        order = os.fsencode(path)
        model, digest = ask_child(__name__, order, b"", tuple[bytes, str], seconds=_MOST_SECONDS)
    except ChildTimeoutError:
        fault = f"the model did not load in {_MOST_SECONDS:.0f} s: export it again"
    except ChildCrashError as error:
        fault = f"the model crashed ONNX Runtime ({error}): export it again"
    except KifumillError as error:
        fault = str(error)
    else:
        return model, Source(as_text(path.name), digest)
    raise KifumillError(f"{path}: {fault}")


def try_model(model: bytes, beside_work: bool) -> None:
    """`check_model`. `beside_work`, a child does it for a large model, since it holds the GIL."""
    if beside_work and len(model) > CHILD_BYTES:
        ask_child(__name__, b"", model, tuple[bytes, str], seconds=_MOST_SECONDS)
    else:
        from kifumill_core.network.onnx.intake import check_model

        check_model(model)


def _read(name: bytes, model: bytes) -> tuple[bytes, str]:
    """A file's checked model and its digest. With no name, it only checks `model`."""
    from kifumill_core.network.onnx.intake import check_model, read_model

    if not name:
        os.nice(_NICENESS)  # the work beside it comes first
        check_model(model)
        return b"", ""
    path = Path(os.fsdecode(name))
    try:
        model = read_model(path)
    except KifumillError as error:
        raise KifumillError(str(error).removeprefix(f"{path}: ")) from None
    return model, file_sha256(path)


if __name__ == "__main__":
    serve(bytes, _read)
