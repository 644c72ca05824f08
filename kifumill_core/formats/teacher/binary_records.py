"""The binary formats by extension, for whatever reads a file of games or teacher positions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from kifumill_core.formats.imported import BinaryFindings, Skip
from kifumill_core.formats.teacher.game_files import split_game_file
from kifumill_core.formats.teacher.hcpe3 import HCPE3, read_hcpe3
from kifumill_core.formats.teacher.pack import PACK, read_pack
from kifumill_core.formats.teacher.positions import HCPE, PSV, read_hcpe, read_psv


class BinaryFormat(NamedTuple):
    """Both functions stream, and neither needs to seek."""

    read: Callable[[BinaryIO, float, Skip], BinaryFindings]
    """Takes the file, the score scale, and what to pass over."""
    split: Callable[[BinaryIO], Iterator[bytes]]
    """Gives all the file's bytes, a record at a time."""


def _fixed_size(size: int, file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, size), b"")


_PSV = BinaryFormat(read_psv, partial(_fixed_size, PSV.itemsize))
BINARY_FORMATS = {
    ".hcpe3": BinaryFormat(read_hcpe3, partial(split_game_file, HCPE3)),
    ".hcpe": BinaryFormat(read_hcpe, partial(_fixed_size, HCPE.itemsize)),
    ".psv": _PSV,
    ".bin": _PSV,  # what YaneuraOu's gensfen names them
    ".pack": BinaryFormat(read_pack, partial(split_game_file, PACK)),
}
