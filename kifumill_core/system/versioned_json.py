"""Reading a run's small JSON files, each of which carries its format's version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from kifumill_core.system.errors import KifumillError

Stored = TypeVar("Stored")

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What decoding damaged JSON can raise."""


class _Version(msgspec.Struct):
    format: int


def read_stored(path: Path, kind: type[Stored], newest: int, remedy: str = "") -> Stored | None:
    """None if the file is absent. A damaged one counts as absent, unless there is a `remedy`."""
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Version).format) > newest:
            raise KifumillError(f"{path} has format {version}: upgrade kifumill")
        return msgspec.json.decode(data, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except MALFORMED as error:
        if remedy:
            raise KifumillError(f"{path} is damaged ({error}): {remedy}") from None
        return None
