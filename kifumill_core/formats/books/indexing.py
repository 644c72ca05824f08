"""Copying start positions out of text, compressed files and archives, into an index.

An index is a folder with the three files that a `RootFile` reads, and `index.json`. It is written
in one pass and in flat memory. A small one is then checked whole.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO

import msgspec

from kifumill_core.formats.books import ybb
from kifumill_core.formats.books.roots import (
    LAYOUTS,
    LINES,
    BadRootError,
    RandomAccessFile,
    RootFile,
    Stretch,
)
from kifumill_core.formats.imported import NO_SKIP, ImportedGame, Truncation, Unread
from kifumill_core.formats.packing.archives import HIDDEN, Member, content_extension, members
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.files import checked
from kifumill_core.formats.teacher.positions import PSV_FORMAT
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Fault, Kifu, replay
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.formats.text.usi_lines import format_usi_line, position_lines, read_usi_lines
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.progress import ProgressLines
from kifumill_core.system.text import decode_lines

INDEX_FORMAT = 3
CHECKED_WHOLE = 100_000
"""Up to this many roots, all are checked beforehand. Beyond it, each is checked when drawn."""
NAMED_FAULTS = 10
"""Of one kind, in one book. The rest are only counted."""
YANEURAOU_BOOK = ".db"
CUT_SHORT = "the file is cut short inside this record"
FILE_NAMES = ("records", "lines", "ends")

_BLOCK_BYTES = 1 << 20
_BLOCK_LINES = 512

Lines = Iterator[tuple[int, str]]
"""USI `position` lines or SFENs, each with the number of its line in the user's file."""


class Index(msgspec.Struct, kw_only=True):
    """What an index holds."""

    format: int = INDEX_FORMAT
    stretches: list[Stretch] = []
    sizes: list[int] = []
    """Of the three files, in bytes."""
    digest: str = ""
    """Of the roots themselves, wherever they came from."""
    passed_over: dict[str, int] = {}
    """How many files in archives were of no format of start positions, by extension."""
    finished: list[int] | None = None
    """The roots in which the game is already over. None unless all were checked."""
    bad: list[int] = []
    """The roots that are no position or break a rule, if all were checked."""
    longest: int = 0
    """The most moves that any other root has, if all were checked."""
    fault_count: int = 0
    """The `bad` roots, and the game records that gave no root."""
    first_faults: list[str] = []
    """The file, place and cause of the first of those."""

    def note_fault(self, message: str) -> None:
        """Count one more entry that is left out."""
        self.fault_count += 1
        if len(self.first_faults) < NAMED_FAULTS:
            self.first_faults.append(message)


def holds_roots(name: str, extension: str) -> bool:
    """Whether a file in a folder or an archive is read. Windows leaves a Thumbs.db anywhere."""
    known = extension in (*TEXT_READERS, *FORMATS, ybb.EXTENSION, YANEURAOU_BOOK)
    return known and name.lower() != "thumbs.db"


def write_index(sources: Sequence[Path], folder: Path) -> Index:
    """Index the files into an empty folder. Raises KifumillError if one cannot be read."""
    with ExitStack() as stack:
        writer = _IndexWriter(
            *(stack.enter_context((folder / name).open("wb")) for name in FILE_NAMES)
        )
        sizes = [_size(source) for source in sources]
        size = sum(sizes)
        progress = ProgressLines(f"indexing {sources[0]}")
        for source, before in zip(sources, accumulate(sizes, initial=0), strict=False):
            for member in members(source):
                if content_extension(source) is None and not holds_roots(
                    member.name, member.extension
                ):
                    writer.pass_over(member)
                    continue
                for _ in writer.copy(member):
                    progress(before + member.bytes_done(), size)
        index = writer.finish()
    if len(roots := open_index(folder, index)) <= CHECKED_WHOLE:
        _check_all(roots, index, ProgressLines(f"checking {sources[0]}"))
    return index


def open_index(folder: Path, index: Index) -> RootFile:
    """The roots of an index. They stay readable if the folder is deleted."""
    return RootFile(index.stretches, *(RandomAccessFile(folder / name) for name in FILE_NAMES))


class _IndexWriter:
    def __init__(self, records: BinaryIO, lines: BinaryIO, ends: BinaryIO) -> None:
        self._records, self._lines, self._ends = records, lines, ends
        self._index = Index()
        self._hash = hashlib.sha256()
        self._entries = 0
        ends.write(bytes(8))

    def pass_over(self, member: Member) -> None:
        if member.extension != HIDDEN:
            counts = self._index.passed_over
            counts[member.extension] = counts.get(member.extension, 0) + 1

    def copy(self, member: Member) -> Iterator[None]:
        """Yields after each block."""
        if member.extension == ybb.EXTENSION:
            return self._copy_records(member.label, member.extension, _ybb_entries(member))
        if (known := FORMATS.get(member.extension)) is None:
            return self._copy_lines(member)
        member = checked(member, known)
        if known.record_bytes:
            return self._copy_records(member.label, member.extension, _blocks(member))
        return self._copy_records(member.label, ".psv", self._positions_of_games(member, known))

    def finish(self) -> Index:
        files = self._records, self._lines, self._ends
        for file in files:
            file.flush()
        self._index.sizes = [file.tell() for file in files]
        self._index.digest = self._hash.hexdigest()
        return self._index

    def _copy_records(self, label: str, extension: str, blocks: Iterable[bytes]) -> Iterator[None]:
        start = self._records.tell()
        for block in blocks:
            self._records.write(block)
            self._hash.update(block)
            yield
        count, rest = divmod(self._records.tell() - start, LAYOUTS[extension].record_bytes)
        if rest:
            self._index.note_fault(f"{label}, record {count + 1}: {CUT_SHORT}")
        self._index.stretches.append(Stretch(label, extension, start, count))

    def _positions_of_games(self, member: Member, known: TeacherFormat) -> Iterator[bytes]:
        """The PSV records that an export of the member's games would have."""
        for found in known.read(member.stream, known.scale, NO_SKIP):
            if isinstance(found, ImportedGame):
                yield PSV_FORMAT.write(found.game(), parse_sfen(found.start_sfen))
            elif isinstance(found, Unread):
                cause = "the file is damaged, and the rest of it was not read"
                self._index.note_fault(f"{member.label}, record {found.record}: {cause}")
            elif type(found) is Fault or isinstance(found, Truncation):  # and no minor fault
                self._index.note_fault(f"{member.label}, {found.place}: {found.cause}")

    def _copy_lines(self, member: Member) -> Iterator[None]:
        first, lines = self._entries, _lines_of(member, self._index.note_fault)
        while block := list(islice(lines, _BLOCK_LINES)):
            entries = [f"{line} {text}".encode() for line, text in block]
            ends = array("Q", accumulate(map(len, entries), initial=self._lines.tell()))
            self._ends.write(ends[1:])
            self._lines.write(b"".join(entries))
            self._hash.update("".join([f"{text}\n" for _, text in block]).encode())
            self._entries += len(block)
            yield
        self._index.stretches.append(Stretch(member.label, LINES, first, self._entries - first))


def _blocks(member: Member) -> Iterator[bytes]:
    return iter(partial(member.stream.read, _BLOCK_BYTES), b"")


def _ybb_entries(member: Member) -> Iterator[bytes]:
    """The moves are read too, and dropped, since a compression's checksum follows them."""
    count, size = ybb.count_entries(member.label, member.stream.read(ybb.HEADER.size)), 0
    for block in _blocks(member):
        yield (entries := block[: count * ybb.ENTRIES.record_bytes - size])
        size += len(entries)
    ybb.require_entries(member.label, count, size)


def _lines_of(member: Member, on_fault: Callable[[str], None]) -> Lines:
    """A file of an unknown extension holds SFENs or `position` lines."""
    lines = decode_lines(member.stream, member.label)
    if member.extension == YANEURAOU_BOOK:
        return _book_positions(lines)
    reader = TEXT_READERS.get(member.extension, read_usi_lines)
    return (
        position_lines(lines)
        if reader is read_usi_lines
        else _last_positions(member, reader(lines), on_fault)
    )


def _book_positions(lines: Iterable[str]) -> Lines:
    """The positions of a .db book, without the lines of moves between them.

    A book that does not count moves gives each position the move number 0, which is dropped.
    """
    for line, text in position_lines(lines):
        if text.startswith("sfen") or text.count("/") == 8:  # a board, after a damaged keyword
            yield line, text.removesuffix(" 0")


def _last_positions(
    member: Member, records: Iterator[Kifu | Fault], on_fault: Callable[[str], None]
) -> Lines:
    for record in records:
        position, fault = (None, record) if isinstance(record, Fault) else replay(record)
        if fault is not None:
            on_fault(f"{member.label}, {fault.place}: {fault.cause}")
            continue
        assert position is not None and isinstance(record, Kifu)
        yield record.line, format_usi_line(position.start_sfen, position.move_codes)


def _check_all(roots: RootFile, index: Index, progress: ProgressLines) -> None:
    index.finished = []
    for number in range(len(roots)):
        try:
            position = roots.position(number)
        except BadRootError as error:
            index.bad.append(number)
            index.note_fault(str(error))
        else:
            if position.outcome():
                index.finished.append(number)
            else:
                index.longest = max(index.longest, len(position.move_codes))
        progress(number + 1, len(roots))


def _size(path: Path) -> int:
    """0 for a file that is missing, which is reported when it is opened."""
    return path.stat().st_size if path.is_file() else 0
