"""The cases of `fuzz.py` for the binary records, books, compressed files and archives."""

import atexit
import bz2
import gzip
import io
import lzma
import random
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import libarchive
import zstandard

from kifumill.bench.games import dense_games
from kifumill.data.imports.reading import parts_of
from kifumill_core.formats.books import indexing, ybb
from kifumill_core.formats.books.likely_lines import LikelyLines
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.formats.imported import NO_SKIP, Unread
from kifumill_core.formats.packing.archives import members
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.positions import HCP_FORMAT
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.sfen import Setup, parse_sfen
from kifumill_core.system.errors import KifumillError

Mutate = Callable[[bytes, random.Random], bytes]

COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.compress,
    ".xz": partial(lzma.compress, preset=0),
    ".bz2": partial(bz2.compress, compresslevel=1),
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def write_pack(game: Game, start: Setup, scale: float) -> bytes:
    plies = b"".join(struct.pack("<Hh", code, 50) for code in game.move_codes)
    return b"\0" + HCP_FORMAT.write(game, start)[:32] + b"\1\0" + plies + b"\x81\0\0"


def read_records(extension: str, data: bytes) -> None:
    """Whatever would be stored must be legal."""
    found = list(FORMATS[extension].read(io.BytesIO(data), SCALE, NO_SKIP))
    sound = [each for each in found if not isinstance(each, Fault | Unread)]
    try:
        for part in parts_of(sound, "0" * 64, "fuzz"):
            for game in decode_game_batch(part.batch):
                check_game(game)
    except KifumillError as error:
        raise AssertionError(f"import would store a bad game: {error}") from error
    if len(sound) < len(found):
        raise KifumillError("faults")


def packed_files(content: bytes) -> dict[str, bytes]:
    files = {"a/棋譜.psv": content, "b.psv.gz": gzip.compress(content)}
    tar, zipped, seven = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with (
        tarfile.open(fileobj=tar, mode="w") as tar_file,
        zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as zip_file,
        libarchive.custom_writer(seven.write, "7zip") as seven_file,
    ):
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar_file.addfile(entry, io.BytesIO(data))
            zip_file.writestr(name, data)
            seven_file.add_file_from_memory(name, len(data), data)
    return {
        **{ending: compress(content) for ending, compress in COMPRESSORS.items()},
        ".tar": tar.getvalue()[:5120],  # without most of its padding
        ".tar.gz": gzip.compress(tar.getvalue()),
        ".zip": zipped.getvalue(),
        ".7z": seven.getvalue(),
    }


def unpack(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    try:
        for member in members(path):
            while member.stream.read(1 << 16):
                pass
    finally:
        path.unlink()
        assert not any(path.parent.iterdir()), "unpacking wrote a file"


def read_streams(path: Path, first: bytes, rest: bytes) -> None:
    """`first` is a sound stream of b"one". Anything after it but padding must give b"two"."""
    path.write_bytes(first + rest)
    try:
        content = b"".join(member.stream.read() for member in members(path))
    finally:
        path.unlink()
    assert content == (b"onetwo" if any(rest) else b"one"), "a stream was dropped"


def books(psv: bytes) -> dict[str, bytes]:
    positions = [psv[start : start + 32] for start in range(0, len(psv), 40)]
    header = ybb.HEADER.pack(b"YANE-BINBOOK-V1", len(positions), 0)
    entries = [each + struct.pack("<QHH", 4 * at, 1, 1) for at, each in enumerate(positions)]
    entry = f"sfen {START_SFEN}\n7g7f none 0 20 1\n"
    return {
        ".ybb": header + b"".join(entries) + bytes(4 * len(positions)),
        ".db": f"#YANEURAOU-DB2016 1.00\n{entry * 3}".encode(),
    }


def read_book(path: Path, checked_whole: int, data: bytes) -> None:
    """A book of over `checked_whole` roots is checked only as they are drawn."""
    path.write_bytes(data)
    try:
        with patch.object(indexing, "CHECKED_WHOLE", checked_whole):
            book = OpeningBook(path)
        for opening in filter(None, map(book.get, range(len(book)))):
            assert Position(opening.sfen).outcome() is None, "the book gave a finished game"
    finally:
        path.unlink()


def read_lines_of_book(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    try:
        line = LikelyLines(path).draw(0.5, 320)
    finally:
        path.unlink()
    position = Position(line.sfen)
    for code in line.moves:
        assert code in position.legal_codes(), "the book gave an illegal move"
        position.push_code(code)


def sample_records() -> dict[str, bytes]:
    """A few short games in each binary format, by its extension."""
    games = dense_games(3, plies=4)
    writers = {known.extensions[0]: known.writer or write_pack for known in FORMATS.values()}
    return {
        extension: b"".join(write(game, parse_sfen(game.start_sfen), SCALE) for game in games)
        for extension, write in writers.items()
    }


def binary_cases(mutate: Mutate) -> dict[str, tuple[Callable[..., bytes], Callable[..., None]]]:
    records = sample_records()
    scratch = tempfile.TemporaryDirectory(prefix="kifumill-fuzz-")
    atexit.register(scratch.cleanup)
    cases = {}
    for extension, data in records.items():
        if FORMATS[extension].has_labels:
            read_records(extension, data)  # which also loads the kernels
            cases[extension] = partial(mutate, data), partial(read_records, extension)
        read_book(path := Path(scratch.name, f"x{extension}"), 9, data)
        cases[f"book {extension}"] = partial(mutate, data), partial(read_book, path, 9)
    for ending, data in packed_files(records[".psv"]).items():
        unpack(path := Path(scratch.name, f"x{ending}"), data)
        cases[ending] = partial(mutate, data), partial(unpack, path)
    for ending, compress in COMPRESSORS.items():
        read = partial(read_streams, Path(scratch.name, f"x{ending}"), compress(b"one"))
        cases[f"second {ending}"] = partial(mutate, compress(b"two")), read
    samples = books(records[".psv"][: 3 * 40])
    for name, checked_whole in ((".db", 9), (".ybb", 9), ("large.ybb", 1)):
        path = Path(scratch.name, f"x{name}")
        read_book(path, checked_whole, data := samples[path.suffix])
        cases[name] = partial(mutate, data), partial(read_book, path, checked_whole)
    read_lines_of_book(path := Path(scratch.name, "lines.db"), samples[".db"])
    cases["lines of .db"] = partial(mutate, samples[".db"]), partial(read_lines_of_book, path)
    return cases
