"""The frames that a shard is made of, and how to find them again among damage.

A frame carries a game batch with its sender and the run's totals, so data and bookkeeping are
committed by one write. Its header has a checksum of its own, so a scan can pick up after damage.
"""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO, NamedTuple

from kifumill_core.records.game_batch import MAX_GAME_BATCH_BYTES
from kifumill_core.system.versioned_json import NewerFormatError

SHARD_FORMAT = 1
NO_SOURCE = bytes(16)
FILLER = b"~"
"""Stands where bytes were set aside, so that no offset in a shard ever changes."""

_MAGIC = b"KMS\xf7"
_PREFIX = struct.Struct("<4sI")  # magic, CRC-32 of the fields
_FIELDS = struct.Struct("<HH16sQIIQQII")  # format, a FrameHeader, the batch's length and CRC-32
HEADER_BYTES = _PREFIX.size + _FIELDS.size
_SEARCH_BYTES = 1 << 16


class Kind(IntEnum):
    """What a frame says."""

    GAMES = 0
    """Games that were written straight into the run."""
    DELIVERED = 1
    """Batch `sequence` of a spool's stream."""
    REJECTED = 2
    """The same, refused. No games. A sound copy may follow."""
    MISSING = 3
    """The stream's batches from its mark to `sequence` were acknowledged, but are not here.

    Behind the mark, it speaks of batch `sequence` alone. No games.
    """
    IMPORTED = 4
    """Sets the mark of an imported source to `sequence`. It may bring more of its games."""


class FrameHeader(NamedTuple):
    """`source` is a stream or an imported file, and `sequence` a place in it."""

    kind: Kind
    source: bytes
    sequence: int
    games: int
    positions: int
    total_games: int
    """Of the run, this frame's included."""
    total_positions: int


class Frame(NamedTuple):
    """A sound frame, between two offsets of its shard."""

    start: int
    end: int
    header: FrameHeader
    batch: bytes


class Damage(NamedTuple):
    """Bytes that are no frame, between two offsets of a shard."""

    start: int
    end: int
    reason: str
    cut_short: bool = False
    """The file ends inside a frame, as it does during a write."""


def encode_frame(header: FrameHeader, batch: bytes) -> bytes:
    """A header and a game batch, which may be empty, as a shard holds them."""
    fields = _FIELDS.pack(SHARD_FORMAT, *header, len(batch), zlib.crc32(batch))
    return _PREFIX.pack(_MAGIC, zlib.crc32(fields)) + fields + batch


def scan(
    file: BinaryIO, start: int, size: int, *, batches: bool = True
) -> Iterator[Frame | Damage]:
    """Everything from `start` to `size` but filler. Without `batches`, only headers are read."""
    while start < size:
        head = _read(file, start, min(HEADER_BYTES, size - start))
        if head.startswith(FILLER) and (end := _end_of_filler(file, start, size)) > start:
            start = end
            continue
        found = _read_frame(file, head, start, size, batches)
        yield found
        start = found.end


def _read_frame(file: BinaryIO, head: bytes, start: int, size: int, batch: bool) -> Frame | Damage:
    parsed = _parse_header(head)
    if parsed is None:
        if len(head) < HEADER_BYTES and _MAGIC.startswith(head[: len(_MAGIC)]):
            return Damage(start, size, "the file ends inside a frame", cut_short=True)
        return Damage(start, _next_header(file, start + 1, size), "no valid frame header")
    header, length, checksum = parsed
    end = start + HEADER_BYTES + length
    if end > size:
        return Damage(start, size, "the file ends inside a frame", cut_short=True)
    if not batch:
        return Frame(start, end, header, b"")
    data = _read(file, start + HEADER_BYTES, length)
    if zlib.crc32(data) != checksum:
        return Damage(start, end, f"the checksum of {header.games} games does not match")
    return Frame(start, end, header, data)


def _parse_header(head: bytes) -> tuple[FrameHeader, int, int] | None:
    if len(head) < HEADER_BYTES:
        return None
    if _PREFIX.unpack_from(head) != (_MAGIC, zlib.crc32(head[_PREFIX.size :])):
        return None
    version, kind, *fields, length, checksum = _FIELDS.unpack_from(head, _PREFIX.size)
    if version > SHARD_FORMAT:
        raise NewerFormatError(f"the run has shards of format {version}: upgrade kifumill")
    if version != SHARD_FORMAT or kind >= len(Kind) or length > MAX_GAME_BATCH_BYTES:
        return None
    return FrameHeader(Kind(kind), *fields), length, checksum


def _next_header(file: BinaryIO, start: int, size: int) -> int:
    for base in range(start, size, _SEARCH_BYTES):
        block = _read(file, base, min(_SEARCH_BYTES + HEADER_BYTES, size - base))
        at = block.find(_MAGIC)
        while at >= 0:
            if _parse_header(block[at : at + HEADER_BYTES]):
                return base + at
            at = block.find(_MAGIC, at + 1)
    return size


def _end_of_filler(file: BinaryIO, start: int, size: int) -> int:
    for base in range(start, size, _SEARCH_BYTES):
        block = _read(file, base, min(_SEARCH_BYTES, size - base))
        if rest := block.lstrip(FILLER):
            return base + len(block) - len(rest)
    return size


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
