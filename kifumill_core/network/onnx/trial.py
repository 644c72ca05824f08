"""Checks a user's model in a child process, since a model can crash the runtime that tries it."""

import os
from pathlib import Path

import msgspec

from kifumill_core.network.onnx.model_file import Model, check_model_file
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
    model, source = read_model_to_play(path, may_be_large=False)
    assert isinstance(model, bytes)
    return model, source


def read_model_to_play(path: Path, may_be_large: bool = True) -> tuple[Model, Source]:
    """As `read_user_model`, for a caller that only opens an evaluator. It takes large models."""
    try:
        check_model_file(path)
        order = os.fsencode(path), may_be_large
        model, digest = ask_child(__name__, order, b"", tuple[Model, str], seconds=_MOST_SECONDS)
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
        ask_child(__name__, (b"", False), model, tuple[bytes, str], seconds=_MOST_SECONDS)
    else:
        from kifumill_core.network.onnx.intake import check_model

        check_model(model)


def _read(order: tuple[bytes, bool], model: bytes) -> tuple[Model, str]:
    """A file's checked model and its digest. With no name, it only checks `model`."""
    from kifumill_core.network.onnx.intake import check_model, read_any_model

    name, may_be_large = order
    if not name:
        os.nice(_NICENESS)  # the work beside it comes first
        check_model(model)
        return b"", ""
    path = Path(os.fsdecode(name))
    try:
        found = read_any_model(path, may_be_large)
    except KifumillError as error:
        raise KifumillError(str(error).removeprefix(f"{path}: ")) from None
    return found, file_sha256(path)


if __name__ == "__main__":
    serve(tuple[bytes, bool], _read)
