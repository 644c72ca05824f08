"""Checks a user's model in a child process, since a model can crash the runtime that tries it.

The child writes the checked model to its standard output, or its refusal to its standard error.
"""

import hashlib
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from kifumill_core.model.model_file import check_model_file
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text

_REFUSED = 2
_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_SECONDS = 600.0


class Source(msgspec.Struct, frozen=True):
    """The file that a user's model came from."""

    name: str
    sha256: str
    """As `sha256sum` gives it. Side files are not covered."""


def read_user_model(path: Path) -> tuple[bytes, Source]:
    """`read_model`, for a process that must outlive a bad model."""
    try:
        check_model_file(path)
    except KifumillError as error:
        raise KifumillError(f"{path}: {error}") from None
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    try:
        child = subprocess.run(command, input=b"", capture_output=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise KifumillError(
            f"{path}: the model did not load in {_MOST_SECONDS:.0f} s: export it again"
        ) from None
    if child.returncode == 0:
        name = as_text(path.name)
        return child.stdout[_DIGEST_BYTES:], Source(name, child.stdout[:_DIGEST_BYTES].hex())
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == _REFUSED:
        raise KifumillError(f"{path}: {last_words}")
    cause = signal.strsignal(-child.returncode) if child.returncode < 0 else last_words
    raise KifumillError(f"{path}: the model crashed ONNX Runtime ({cause}): export it again")


def _main(path: Path) -> int:
    from kifumill_core.model.intake import read_model

    try:
        model = read_model(path)
    except KifumillError as error:
        print(" ".join(str(error).removeprefix(f"{path}: ").split()), file=sys.stderr)
        return _REFUSED
    with path.open("rb") as file:
        sys.stdout.buffer.write(hashlib.file_digest(file, "sha256").digest())
    sys.stdout.buffer.write(model)
    return 0


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1])))
