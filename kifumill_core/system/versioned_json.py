"""Reading and writing the small JSON files that carry their format's version.

Each is a struct with a whole number in its `format` field. A reader ignores fields that it does
not know, so a field that an older kifumill must not miss needs a new format number.
"""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic

Stored = TypeVar("Stored")


class NewerFormatError(KifumillError):
    """Sound data that only a later kifumill can read, which must not be taken for damage."""


class DamagedFileError(KifumillError):
    """Bytes that are not the JSON which their file should hold."""


class _Version(msgspec.Struct):
    format: int


def decode_stored(data: bytes | str, kind: type[Stored], newest: int, origin: object) -> Stored:
    """One JSON document as a `kind`. `origin` names it in errors.

    Raises `NewerFormatError` if its format is above `newest`, and otherwise `DamagedFileError`.
    """
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) > newest:
            raise NewerFormatError(f"{origin} has format {version}: upgrade kifumill")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedFileError(f"{origin} is damaged ({error})") from None


def read_stored(path: Path, kind: type[Stored], newest: int, remedy: str = "") -> Stored | None:
    """The file as a `kind`, or None if it is absent.

    A damaged file counts as absent, unless there is a `remedy` to raise `DamagedFileError` with.
    """
    try:
        return decode_stored(path.read_bytes(), kind, newest, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DamagedFileError as error:
        if remedy:
            raise DamagedFileError(f"{error}: {remedy}") from None
        return None


def read_stored_lines(
    path: Path, kind: type[Stored], newest: int, last_bytes: int | None = None
) -> list[Stored]:
    """The whole lines of a JSON Lines file, or of its `last_bytes`. Torn lines are skipped."""
    entries = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        if last_bytes is not None:
            file.seek(max(0, path.stat().st_size - last_bytes))
        for line in file:
            with suppress(DamagedFileError):
                entries.append(decode_stored(line, kind, newest, path))
    return entries


def write_stored(path: Path, value: msgspec.Struct, *, durable: bool = True) -> None:
    """Replace the file in one step. `durable` also makes it survive a power cut."""
    write_atomic(path, msgspec.json.encode(value), durable=durable)
