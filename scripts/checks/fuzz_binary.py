"""The cases of `fuzz.py` for the binary records, compressed files and archives."""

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

import libarchive
import zstandard

from kifumill.bench.ingest import dense_games
from kifumill.data.imports.reading import parts_of
from kifumill_core.formats.archives import members
from kifumill_core.formats.binary_records import BINARY_FORMATS
from kifumill_core.formats.hcpe3 import write_hcpe3
from kifumill_core.formats.imported import NO_SKIP, Unread
from kifumill_core.formats.kifu import Fault
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher import write_hcp, write_hcpe, write_psv
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.sfen import Setup, parse_sfen
from kifumill_core.system.errors import KifumillError

Mutate = Callable[[bytes, random.Random], bytes]


def write_pack(game: Game, start: Setup) -> bytes:
    plies = b"".join(struct.pack("<Hh", code, 50) for code in game.move_codes)
    return b"\0" + write_hcp(game, start)[:32] + b"\1\0" + plies + b"\x81\0\0"


def read_records(extension: str, data: bytes) -> None:
    """Whatever would be stored must be legal."""
    found = list(BINARY_FORMATS[extension].read(io.BytesIO(data), SCALE, NO_SKIP))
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
        ".gz": gzip.compress(content),
        ".xz": lzma.compress(content, preset=0),
        ".bz2": bz2.compress(content, 1),
        ".zst": zstandard.compress(content),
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


def binary_cases(mutate: Mutate) -> dict[str, tuple[Callable[..., bytes], Callable[..., None]]]:
    games = dense_games(3, plies=4)
    writers = {".hcpe3": write_hcpe3, ".hcpe": write_hcpe, ".psv": write_psv, ".pack": write_pack}
    records = {
        extension: b"".join(write(game, parse_sfen(game.start_sfen)) for game in games)
        for extension, write in writers.items()
    }
    scratch = tempfile.TemporaryDirectory(prefix="kifumill-fuzz-")
    atexit.register(scratch.cleanup)
    cases = {}
    for extension, data in records.items():
        read_records(extension, data)  # which also loads the kernels
        cases[extension] = partial(mutate, data), partial(read_records, extension)
    for ending, data in packed_files(records[".psv"]).items():
        unpack(path := Path(scratch.name, f"x{ending}"), data)
        cases[ending] = partial(mutate, data), partial(unpack, path)
    return cases
