"""A user's file as a stream of named members, whether it is plain, compressed or an archive.

    for member in members(Path("games.tar.xz")):
        if member.extension == ".psv":
            data = member.stream.read(40 * 4096)

Nothing is unpacked to a path: a member's name is only a label. Every failure, also one in the
middle of a `read`, is a `KifumillError` that names the file.
"""

import ctypes
import io
import locale
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import zstandard

from kifumill_core.formats.packing.compression import BLOCK, COMPRESSIONS, Blocks
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text, one_line, open_input, printable

FREE_BYTES = 64 << 20
MOST_EXPANSION = 200
"""A file may unpack to `FREE_BYTES` plus this many times what has been read of it."""
MOST_LAYERS = 4
"""Of packing. A `.csa.xz` in a `.tar.gz` has three."""
_MEMBER_BYTES = 2048  # charged for each, so that a flood of empty ones is a bomb too

_Entries = Iterator[tuple[str, Blocks]]


class UnreadableError(KifumillError):
    """A compressed file or an archive cannot be read on from here."""


class CutShortError(UnreadableError):
    """It ends early, as an unfinished download does. What was read of it is sound."""


class BombError(UnreadableError):
    """It unpacks to more than the limits allow."""


class Member(NamedTuple):
    """One file's content. The stream is only valid until the next member is asked for."""

    name: str
    """Without folders or the suffix of its compression: `a.psv` for `data/a.psv.xz`."""
    label: str
    """For messages: the path, then the place inside it if it is an archive."""
    extension: str
    """Of `name`, in lower case. A hidden file in an archive has `HIDDEN` instead."""
    stream: io.BufferedReader
    """Only that of a plain file can seek."""
    bytes_done: Callable[[], int]
    """How far reading has come in the file on disk, for a progress bar."""


HIDDEN = "hidden"


def members(path: Path) -> Iterator[Member]:
    """The files that `path` holds, in its own order. A plain or compressed file holds one.

    Packing is known by the name's ending. Folders and links in an archive are no members.
    """
    with open_input(path) as file:
        meter = _Meter(file, as_text(str(path)))
        yield from _unpack(as_text(path.name), meter.label, file, meter, 0)


def check_packing(path: Path, on_read: Callable[[int], None]) -> None:
    """Unpack all of a file and keep nothing, so that it is refused before any of it is used.

    A file that is only cut short passes. So does a zip with a damaged member, which fails alone
    when it is read. `on_read` is told the members' `bytes_done`.
    """
    with suppress(CutShortError):
        for member in members(path):
            try:
                while member.stream.read1(BLOCK):
                    on_read(member.bytes_done())
            except BombError:
                raise
            except UnreadableError:
                continue  # if the damage is in the archive itself, its next member fails too


def is_packed(path: Path) -> bool:
    """Whether the name is that of a compressed file or an archive."""
    return path.suffix.lower() in (*COMPRESSIONS, *_ARCHIVES, *_SHORT_FORMS)


def content_extension(path: Path) -> str | None:
    """`.psv` for both `a.psv` and `a.PSV.xz`. None for an archive, which may hold anything."""
    while path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return None if is_packed(path) else path.suffix.lower()


def is_hidden(inner_path: str) -> bool:
    """Whether a relative path is that of a dot file, or leads through a dot folder."""
    return any(part[0] == "." and part != ".." for part in PurePosixPath(inner_path).parts)


class _Meter:
    """Holds what a file unpacks to against what has been read of it."""

    def __init__(self, file: io.BufferedReader, label: str) -> None:
        self.label, self._file = label, file
        self._unpacked: Counter[int] = Counter()  # by layer
        self._furthest = 0

    def bytes_done(self) -> int:
        self._furthest = max(self._furthest, os.lseek(self._file.fileno(), 0, os.SEEK_CUR))
        return self._furthest

    def count(self, layer: int, size: int) -> None:
        self._unpacked[layer] += size
        if self._unpacked[layer] > FREE_BYTES + MOST_EXPANSION * self.bytes_done():
            raise BombError(
                f"{self.label} unpacks to over {MOST_EXPANSION} times its size, which is the "
                "limit: if you trust it, unpack it yourself"
            )


class _Unpacked(io.RawIOBase):
    """Blocks as a stream, metered. Once it has failed, it fails on every read."""

    def __init__(self, blocks: Blocks, label: str, count: Callable[[int], None]) -> None:
        self._blocks, self._label, self._count = blocks, label, count
        self._block = memoryview(b"")
        self._failure: UnreadableError | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer as a plain file does. What lies before a fault comes out first."""
        filled = 0
        while filled < len(buffer) and (self._block or self._next_block()):
            size = min(len(buffer) - filled, len(self._block))
            buffer[filled : filled + size], self._block = self._block[:size], self._block[size:]
            filled += size
        if self._failure and not filled:
            raise self._failure
        return filled

    def _next_block(self) -> bool:
        if not self._failure:
            try:
                with _named_failures(self._label):
                    block = next(filter(None, self._blocks), b"")
                self._count(len(block))
                self._block = memoryview(block)
            except UnreadableError as failure:
                self._failure = failure
        return bool(self._block)


@contextmanager
def _named_failures(label: str) -> Iterator[None]:
    try:
        yield
    except KifumillError:
        raise
    except EOFError:
        raise CutShortError(f"{label} is truncated: fetch or copy it again") from None
    except (
        OSError,
        ValueError,
        RuntimeError,  # zipfile's word for a password, or a method that it lacks
        zlib.error,
        lzma.LZMAError,
        zstandard.ZstdError,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        raise UnreadableError(
            f"cannot unpack {label} ({one_line(error)}): fetch it again, or unpack it yourself"
        ) from None


def _unpack(
    name: str, label: str, stream: io.BufferedReader, meter: _Meter, layer: int
) -> Iterator[Member]:
    stem, extension = os.path.splitext(name)  # noqa: PTH122 (a member's name may be empty)
    extension = extension.lower()
    if extension in _SHORT_FORMS:
        stem, extension = f"{stem}.tar", _SHORT_FORMS[extension]
    if extension not in COMPRESSIONS and extension not in _ARCHIVES:
        yield Member(name, label, extension, stream, meter.bytes_done)
        return
    if layer == MOST_LAYERS:
        raise BombError(f"{label} is packed over {MOST_LAYERS} times: unpack it yourself")

    def opened(blocks: Blocks, label: str) -> io.BufferedReader:
        return io.BufferedReader(_Unpacked(blocks, label, partial(meter.count, layer)), BLOCK)

    if extension in COMPRESSIONS:
        content = opened(COMPRESSIONS[extension](stream), label)
        yield from _unpack(stem, label, content, meter, layer + 1)
        return
    with _named_failures(label):
        for inner_path, blocks in _ARCHIVES[extension](stream):
            meter.count(layer, _MEMBER_BYTES)
            place = printable(inner_path).replace("\\", "/")
            inner_name, inner_label = PurePosixPath(place).name, f"{label}/{place}"
            content = opened(blocks, inner_label)
            if is_hidden(place):
                yield Member(inner_name, inner_label, HIDDEN, content, meter.bytes_done)
            else:
                yield from _unpack(inner_name, inner_label, content, meter, layer + 1)


def _blocks(open_file: Callable[[Any], Any], source: Any) -> Blocks:
    """`read1` hands over all that lies before a fault, where `read` would lose a block."""
    with open_file(source) as file:
        yield from iter(partial(file.read1, BLOCK), b"")


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            match type(error).__name__:
                case "EOFHeaderError":
                    raise
                case "EmptyHeaderError" | "TruncatedHeaderError":
                    raise EOFError from None
            raise tarfile.ReadError(str(error)) from None


def _tar_entries(stream: IO[bytes]) -> _Entries:
    with _early_end(), tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        while entry := archive.next():
            if entry.isfile():
                yield entry.name, _tar_blocks(archive, entry)
            archive.members.clear()  # type: ignore[attr-defined]  # it keeps every header
    while rest := stream.read(BLOCK):  # the compression's checksum comes last
        if rest.strip(b"\0"):
            raise tarfile.ReadError("data follows the archive's end")


def _tar_blocks(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Blocks:
    with _early_end():
        yield from _blocks(archive.extractfile, entry)


@contextmanager
def _early_end() -> Iterator[None]:
    try:
        yield
    except tarfile.ReadError as error:
        raise (EOFError() if "unexpected end" in str(error) else error) from None


def _zip_entries(stream: IO[bytes]) -> _Entries:
    with _seekable(stream) as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.filename.endswith("/"):
                yield _zip_name(entry), _blocks(archive.open, entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """A name that is not marked as UTF-8 may still be, or is Shift_JIS from Japanese Windows.

    zipfile has read it as code page 437. Its `metadata_encoding` would not do: it takes only one
    encoding, and refuses the whole archive over one name that does not fit.
    """
    if entry.flag_bits & 0x800:
        return entry.filename
    written = entry.filename.encode("cp437", errors="replace")
    try:
        return written.decode()
    except UnicodeDecodeError:
        return written.decode("cp932", errors="replace")


def _7z_entries(stream: IO[bytes]) -> _Entries:
    with _seekable(stream) as file, _libarchive() as library:
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        with library.fd_reader(file.fileno(), "7zip", "none") as archive:
            entries = iter(archive)
            while True:
                with _utf8_locale():
                    if (entry := next(entries, None)) is None:
                        return
                    name = entry.pathname
                if entry.isfile:
                    if not name:
                        raise OSError("the name of a file in it cannot be read")
                    yield os.fsdecode(name), _7z_blocks(entry)


@contextmanager
def _utf8_locale() -> Iterator[None]:
    """For this thread alone. libarchive drops a name that the locale cannot spell."""
    libc, handle = ctypes.CDLL(None), ctypes.c_void_p
    libc.newlocale.restype = libc.uselocale.restype = handle
    utf8 = handle(libc.newlocale(1 << locale.LC_CTYPE, b"C.UTF-8", None))
    before = handle(libc.uselocale(utf8))  # a null, where that locale is missing, changes nothing
    try:
        yield
    finally:
        libc.uselocale(before)
        if utf8:
            libc.freelocale(utf8)


def _7z_blocks(entry: Any) -> Blocks:
    with _libarchive():
        yield from entry.get_blocks(BLOCK)


@contextmanager
def _libarchive() -> Iterator[Any]:
    """Loaded late, since it needs a library of the system's that only `.7z` uses."""
    try:
        import libarchive
    except (ImportError, OSError, AttributeError):
        raise OSError("reading .7z needs libarchive-c and the system's libarchive") from None
    try:
        yield libarchive
    except libarchive.ArchiveError as error:
        raise OSError(error.msg or "it is damaged") from None


@contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """zip and 7z keep their index at the end, so a nested one is copied to a nameless file."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


_ARCHIVES: dict[str, Callable[[IO[bytes]], _Entries]] = {
    ".zip": _zip_entries,
    ".7z": _7z_entries,
    ".tar": _tar_entries,
}
_SHORT_FORMS = {".tgz": ".gz", ".txz": ".xz", ".tbz2": ".bz2", ".tzst": ".zst"}
