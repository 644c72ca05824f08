"""YaneuraOu's binary book, `.ybb`. Only its positions are read.

| part | fields |
|---|---|
| header | 16 bytes of magic, u64 number of positions, u64 flags |
| each position | a PackedSfen, u64 offset of its moves, u16 move number, u16 number of moves |
| moves | the rest of the file |
"""

import struct

import numpy as np

from kifumill_core.formats.teacher.huffman import PACKED_SFEN
from kifumill_core.formats.teacher.records import POSITION_FIELD, PositionFormat
from kifumill_core.system.errors import KifumillError

EXTENSION = ".ybb"
HEADER = struct.Struct("<16sQQ")
_ENTRY = np.dtype([POSITION_FIELD, ("offset", "<u8"), ("ply", "<u2"), ("count", "<u2")])
ENTRIES = PositionFormat(name=".ybb", extensions=(EXTENSION,), layout=_ENTRY, codec=PACKED_SFEN)

_MAGIC = b"YANE-BINBOOK-V1\0"
_KNOWN_FLAGS = 1  # each move has a depth


def count_entries(label: str, header: bytes) -> int:
    """The positions that a file's first bytes promise. Raises KifumillError for any other file."""
    if len(header) < HEADER.size or not header.startswith(_MAGIC[:-2]):
        raise KifumillError(
            f"{label} does not begin as a .ybb book does: check its extension, or fetch it again"
        )
    magic, count, flags = HEADER.unpack(header)
    if magic != _MAGIC or flags & ~_KNOWN_FLAGS:
        raise KifumillError(f"{label} is a newer kind of .ybb book: convert it to .db")
    return int(count)


def require_entries(label: str, count: int, size: int) -> None:
    """Raises KifumillError unless the `size` bytes after the header hold `count` positions."""
    if size < count * _ENTRY.itemsize:
        raise KifumillError(
            f"{label} is cut short after {size // _ENTRY.itemsize:,} of its {count:,} positions: "
            "fetch or copy it again"
        )
