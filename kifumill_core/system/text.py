"""Text files as people save them: any common encoding, any line ending."""

import io
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kifumill_core.system.errors import KifumillError, brief

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "euc_jp")
_BLOCK = 1 << 20
LONGEST_LINE = 1 << 20
"""In characters. It bounds the memory that a file without line breaks can take."""
MISFIT = re.compile("[\ufffd\x80\uf8f0-\uf8f3]")
"""What a byte that fits no character is decoded to. All but the first come from cp932."""
_NAMED_LINES = 10
_ENCODING_NAMES = {"CP932": "Shift_JIS", "EUC-JP": "EUC-JP"}
"""By chardet's names, for the encodings that are not Unicode's own."""

log = logging.getLogger(__name__)


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole file, each line ending in a plain newline."""
    return "".join(f"{line}\n" for line in read_lines(path))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of a file that a user named, as `decode_lines` gives them."""
    with open_input(path) as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: io.BufferedIOBase, name: str, quiet: bool = False) -> Iterator[str]:
    """A stream's lines without their endings, in flat memory. `name` is for messages.

    The first block decides the encoding. Bytes that do not fit it become a `MISFIT`, so that one
    garbled comment does not cost a file. Their lines are named in the log, unless this pass over
    the file is `quiet`. The stream need not seek, and is left open.
    """
    import chardet  # 50 ms, which a command that reads no text need not wait for

    buffered = io.BufferedReader(_Borrowed(stream), _BLOCK)
    head = buffered.peek()
    encoding = chardet.detect(
        head, max_bytes=_BLOCK, include_encodings=_ENCODINGS, no_match_encoding="cp932"
    )["encoding"]
    if encoding is None:
        before, nul, _ = head.partition(b"\0")
        raise _no_text(name, before.count(b"\n") + 1 if nul else None)
    legacy, misfits = _ENCODING_NAMES.get(encoding.upper()), 0
    if legacy and not quiet:
        # Lines that are sound UTF-8 do not fit either, and naming them would hide the cause.
        quiet = _report_mixture(head, name, legacy)
    text = io.TextIOWrapper(buffered, encoding, "replace")
    for number, whole in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line := whole.removesuffix("\n")) > LONGEST_LINE:
            raise KifumillError(
                f"{name} has a line of over {LONGEST_LINE:,} characters: check its name and "
                "extension, or break the line"
            )
        if "\0" in line:
            raise _no_text(name, number)
        if not (quiet or line.isascii()) and MISFIT.search(line):
            misfits += 1
            if misfits <= _NAMED_LINES:
                log.warning(
                    "%s, line %d: some bytes are not %s, so the file is damaged there or mixes "
                    "encodings: mend the line, or save each part as UTF-8",
                    *(name, number, legacy or encoding.upper().removesuffix("-SIG")),
                )
        # Joined files keep a byte order mark each, and DOS tools end a file with Ctrl-Z.
        yield line.rstrip("\x1a").lstrip("\ufeff")
    if misfits > _NAMED_LINES:
        log.warning("%s has %s more such lines", name, f"{misfits - _NAMED_LINES:,}")


class _Borrowed(io.RawIOBase):
    """A stream that its reader cannot close. All that lies before a fault in it is handed over."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _no_text(name: str, nul_line: int | None) -> KifumillError:
    why = f", or is damaged: line {nul_line} has a NUL byte. Mend it, or" if nul_line else ":"
    return KifumillError(f"{name} is not a text file{why} check its name and extension")


def _report_mixture(head: bytes, name: str, read_as: str) -> bool:
    """Whether a file that was not taken for UTF-8 has Japanese in UTF-8. If so, log where."""
    first: dict[bool, int] = {}  # line, by whether it is UTF-8
    for number, line in enumerate(head.splitlines(), 1):
        if not line.isascii():
            text = line.decode(errors="replace")
            if "\ufffd" in text or max(text) >= "\u2000":  # half-width kana can mimic lower ones
                first.setdefault("\ufffd" not in text, number)
    if len(first) == 2:
        log.warning(
            "%s, line %d: this is not UTF-8, but line %d is, so the file is damaged there or mixes "
            "encodings. It is read as %s, which garbles its UTF-8: mend the line, or save each "
            "part as UTF-8",
            *(name, first[False], first[True], read_as),
        )
    return len(first) == 2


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


def printable(text: str) -> str:
    """Others' text for a terminal, a log or a page. Whatever could steer one becomes a `?`."""
    return "".join(each if each.isprintable() else "?" for each in text)


def one_line(error: BaseException) -> str:
    """A library's error, cut to fit in one of our messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:120]} ... {text[-280:]}"


def expand_home(path: str, origin: str) -> Path:
    """`path` with its leading ~ spelled out. `origin` says where the user gave it."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise KifumillError(
            f"{origin}: {brief(path)} starts at a home folder that does not exist: give a full "
            "path, or put ./ before a name that begins with ~"
        ) from None
