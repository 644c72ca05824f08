"""Text files as people save them: any common encoding, any line ending."""

import codecs
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from kifumill_core.system.errors import KifumillError, brief

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Strictest first: Shift_JIS accepts most EUC-JP, as half-width kana, but not the other way round.
_UNMARKED = ("utf-8", "euc_jp", "cp932")
_BLOCK = 1 << 16
LONGEST_LINE = 1 << 20
"""In characters. It bounds the memory that a file without line breaks can take."""


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole file, each line ending in a plain newline."""
    return "".join(f"{line}\n" for line in read_lines(path))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The file's lines without their endings, in flat memory.

    Bytes that fit no encoding become U+FFFD, so that one garbled comment does not cost a file.
    """
    with open_input(path) as raw:
        encoding = _encoding(raw)
    with Path(path).open(encoding=encoding, errors="replace") as file:
        while line := file.readline(LONGEST_LINE + 1):
            if "\0" in line or len(line) > LONGEST_LINE:
                raise KifumillError(f"{path} is not a text file: check its name and extension")
            # Joined files keep a byte order mark each, and DOS tools end a file with Ctrl-Z.
            yield line.rstrip("\n\x1a").lstrip("\ufeff")


def open_input(path: str | os.PathLike[str]) -> BufferedReader:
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
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise KifumillError(
            f"{origin}: {brief(path)} starts at a home folder that does not exist: give a full "
            "path, or put ./ before a name that begins with ~"
        ) from None


def _encoding(file: BinaryIO) -> str:
    head = file.read(_BLOCK)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero halves of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 2 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        return "utf-8"  # no text in any encoding, as reading will soon find: spare the rest
    misfits = {}
    for encoding in _UNMARKED:
        misfits[encoding] = _count_misfits(file, encoding)
        if not misfits[encoding]:
            break
    return min(misfits, key=misfits.__getitem__)


def _count_misfits(file: BinaryIO, encoding: str) -> int:
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    file.seek(0)
    count = 0
    while block := file.read(_BLOCK):
        count += decoder.decode(block).count("\ufffd")
    return count + decoder.decode(b"", final=True).count("\ufffd")
