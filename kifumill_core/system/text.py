"""Text files as people save them: any common encoding, any line ending."""

import codecs
import io
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from kifumill_core.system.errors import KifumillError, brief

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "euc_jp")
_BLOCK = 1 << 20
LONGEST_LINE = 1 << 20
"""In characters. It bounds the memory that a file without line breaks can take."""


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole file, each line ending in a plain newline."""
    return "".join(f"{line}\n" for line in read_lines(path))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of a file that a user named, as `decode_lines` gives them."""
    with open_input(path) as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: io.BufferedIOBase, name: str) -> Iterator[str]:
    """A stream's lines without their endings, in flat memory. `name` is for messages.

    The first block decides the encoding. Later bytes that do not fit it become U+FFFD, so that
    one garbled comment does not cost a file. The stream need not seek, and is left open.
    """
    import chardet  # 50 ms, which a command that reads no text need not wait for

    head = stream.read1(_BLOCK)
    encoding = chardet.detect(
        head, max_bytes=_BLOCK, include_encodings=_ENCODINGS, no_match_encoding="cp932"
    )["encoding"]
    no_text = KifumillError(f"{name} is not a text file: check its name and extension")
    if encoding is None:
        raise no_text
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), True)
    rest = ""
    for block in chain([head], iter(partial(stream.read1, _BLOCK), b""), [b""]):
        *lines, rest = (rest + decoder.decode(block, final=not block)).split("\n")
        if rest and not block:
            lines, rest = [*lines, rest], ""
        if max(map(len, [*lines, rest])) > LONGEST_LINE:
            raise KifumillError(
                f"{name} has a line of over {LONGEST_LINE:,} characters: check its name and "
                "extension, or break the line"
            )
        for line in lines:
            if "\0" in line:
                raise no_text
            # Joined files keep a byte order mark each, and DOS tools end a file with Ctrl-Z.
            yield line.rstrip("\x1a").lstrip("\ufeff")


def open_input(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Open a file that a user named, for reading more than once."""
    if Path(path).exists() and not Path(path).is_file():
        raise KifumillError(f"{path} is not a plain file: name a file, not a folder or a pipe")
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise KifumillError(f"cannot read {path} ({error.strerror}): check the path") from None


def as_text(name: str) -> str:
    """A file's name or an argument may hold bytes that are not UTF-8. Each becomes a `?`."""
    return name.encode(errors="replace").decode()


def expand_home(path: str, origin: str) -> Path:
    """`path` with its leading ~ spelled out. `origin` says where the user gave it."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise KifumillError(
            f"{origin}: {brief(path)} starts at a home folder that does not exist: give a full "
            "path, or put ./ before a name that begins with ~"
        ) from None
