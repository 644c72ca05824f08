"""The user's files as streams to inspect. Each gives all that lies before any fault."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from kifumill_core.formats.packing.archives import Member, UnreadableError, members
from kifumill_core.formats.packing.folders import files_under
from kifumill_core.formats.teacher.base import HEAD_BYTES, TeacherFormat
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Kifu
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import decode_lines, open_input

EXTENSIONS = [*FORMATS, *TEXT_READERS]
_BOOKS = (".db", ".ybb")
_BLOCK = 1 << 20
_TRIAL_LINES = 10_000
_SIGNATURES = {
    b"\xfd7zXZ\0": ".xz",
    b"\x1f\x8b\x08": ".gz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"BZh9": ".bz2",
    b"PK\3\4": ".zip",
    b"7z\xbc\xaf\x27\x1c": ".7z",
}
"""The bytes with which each kind of packing begins."""


def find_files(paths: Sequence[Path], passed_over: Counter[str]) -> list[Path]:
    """Each folder gives the files under it, and those of other kinds are counted."""
    files = []
    for path in paths:
        if not path.is_dir():
            open_input(path).close()
            files.append(path)
        elif (path / "run.json").exists():
            raise KifumillError(
                f"{path} is a run: see its games with `kifumill report`, or export them to a file"
            )
        else:
            files += files_under(path, EXTENSIONS, passed_over)
    return files


class _UpToFailure(io.RawIOBase):
    """A member that seems to end where its packing fails."""

    def __init__(self, member: Member, on_read: Callable[[int], None]) -> None:
        self._member, self._on_read = member, on_read
        self.failure: UnreadableError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._member.stream.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._member.stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._on_read(self._member.bytes_done())
        try:
            data = self._member.stream.read1(len(buffer))  # `readinto1` loses bytes at a failure
        except UnreadableError as failure:
            data, self.failure = b"", failure
        buffer[: len(data)] = data
        return len(data)


class Source:
    """One file's content, to be read once. `on_read` is told the place in the file on disk."""

    def __init__(self, member: Member, on_read: Callable[[int], None] = lambda _: None) -> None:
        self.label, self.extension = member.label, member.extension
        self.format = FORMATS.get(member.extension)
        """None for a text."""
        self._raw = _UpToFailure(member, on_read)
        self.stream: io.BufferedReader = io.BufferedReader(self._raw, HEAD_BYTES)
        self.head = self.stream.peek()
        """The first `HEAD_BYTES`, or all if there are fewer. The stream still gives them."""

    @property
    def failure(self) -> UnreadableError | None:
        """Why unpacking ended early, if it has."""
        return self._raw.failure

    def skip(self, size: int) -> int:
        """Pass over so many bytes, and give how many there were."""
        if self.stream.seekable():
            start = self.stream.tell()
            return self.stream.seek(min(start + size, self.stream.seek(0, os.SEEK_END))) - start
        left = size
        while left and (block := self.stream.read(min(left, _BLOCK))):
            left -= len(block)
        return size - left

    def check_format(self) -> None:
        """Refuse it if it is not what its name says. The message tells what it is, if it can."""
        if self.extension in _BOOKS:
            raise KifumillError(
                f"{self.label} is an opening book, which inspect does not read: name a teacher "
                "file or a game record"
            )
        if self.extension not in EXTENSIONS:
            fix = _renaming(self.head) or f"end it in one of {', '.join(EXTENSIONS)}"
            raise KifumillError(f"{self.label} names no format: {fix}")
        if not self.format:
            return
        try:
            self.format.check_head(self.head, self.label)
        except KifumillError as error:
            if renaming := _renaming(self.head):
                raise KifumillError(f"{str(error).rpartition(': ')[0]}: {renaming}") from None
            if not self._ends_soundly(self.format):
                raise

    def check_text_format(self) -> None:
        """Refuse a text that is of another format. It is slow, so ask only if the text is bad."""
        if renaming := _renaming(self.head, besides=self.extension):
            raise KifumillError(f"{self.label} is not a {self.extension} file: {renaming}")

    def _ends_soundly(self, known: TeacherFormat) -> bool:
        """If so, a file that begins badly is damaged there, and the rest is worth a report."""
        if not (known.record_bytes and self.stream.seekable()):
            return False
        start = max(0, self.stream.seek(0, os.SEEK_END) - HEAD_BYTES)
        self.stream.seek(start - start % known.record_bytes)
        tail = self.stream.read()
        self.stream.seek(0)
        return _is_of(known, tail)


def first_extension(path: Path) -> str | None:
    """That of the first file in `path` that can be inspected, if one is among the first hundred."""
    with suppress(KifumillError):
        extensions = (member.extension for member in islice(members(path), 100))
        return next((each for each in extensions if each in EXTENSIONS), None)
    return None


def _renaming(head: bytes, besides: str = "") -> str:
    """Advice for a file that begins so. Empty if it is of no format that can be told."""
    for signature, ending in _SIGNATURES.items():
        if head.startswith(signature):
            return f"it is packed, so add {ending} to its name"
    for extension in _fitting_extensions(head):
        is_same = extension in TEXT_READERS and TEXT_READERS[extension] is TEXT_READERS.get(besides)
        return "" if is_same else f"it reads as {extension}, so give it that extension"
    return ""


def _fitting_extensions(head: bytes) -> Iterator[str]:
    yield from filter(lambda extension: _is_of(FORMATS[extension], head), FORMATS)
    with suppress(KifumillError):
        lines = list(islice(decode_lines(io.BytesIO(head), "", quiet=True), _TRIAL_LINES))
        yield from filter(partial(_is_text_of, lines), TEXT_READERS)


def _is_of(known: TeacherFormat, data: bytes) -> bool:
    unreadable, records = known.count_unreadable(data)
    return 2 * unreadable < records


def _is_text_of(lines: list[str], extension: str) -> bool:
    with suppress(KifumillError):
        records = TEXT_READERS[extension](lines)
        are_read = [isinstance(record, Kifu) for record in islice(records, 10)]
        return any(are_read) and 2 * sum(are_read) >= len(are_read)
    return False
