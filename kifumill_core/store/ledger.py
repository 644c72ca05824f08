"""What a run has stored, from whom: the sum of all its frame headers."""

import struct
import zlib
from typing import Self

import msgspec

from kifumill_core.store.frames import FrameHeader, Kind
from kifumill_core.system.versioned_json import DamagedFileError, NewerFormatError

LEDGER_FORMAT = 1
WHOLE_SOURCE = (1 << 64) - 1
"""The mark of a source that was imported to its end."""

_MAGIC = b"KML\x00"
_PREFIX = struct.Struct("<4sI")  # magic, CRC-32 of all that follows
_VERSION = struct.Struct("<I")


class Ledger(msgspec.Struct):
    """A run's totals, and how far each source of games has been stored."""

    games: int = 0
    positions: int = 0
    marks: dict[bytes, int] = {}
    """For each stream its last settled batch, and the marks of imports: see `sources`."""
    gaps: dict[bytes, list[tuple[int, int]]] = {}
    """Batches below a stream's mark that the run has lost, as (first, last). They may come yet."""
    rejections: dict[bytes, int] = {}
    """How many batches of each stream were rejected, and have not come whole since."""

    def mark(self, source: bytes) -> int:
        """0 for a source that has never been seen."""
        return self.marks.get(source, 0)

    def is_missing(self, source: bytes, sequence: int) -> bool:
        """Whether the game batch was acknowledged once, and is not in the run."""
        return any(first <= sequence <= last for first, last in self.gaps.get(source, ()))

    def is_settled(self, source: bytes, sequence: int) -> bool:
        """Whether the batch was stored or rejected."""
        return sequence <= self.mark(source) and not self.is_missing(source, sequence)

    @property
    def rejected_batches(self) -> int:
        return sum(self.rejections.values())

    @property
    def missing_batches(self) -> int:
        return sum(last - first + 1 for gaps in self.gaps.values() for first, last in gaps)

    def apply(self, header: FrameHeader) -> None:
        """Take in the next frame of the log."""
        self.games, self.positions = header.total_games, header.total_positions
        match header.kind:
            case Kind.IMPORTED:
                self.marks[header.source] = header.sequence
            case Kind.MISSING:
                self._skip_to(header.source, header.sequence)
                self._reopen(header.source, header.sequence)
            case Kind.DELIVERED if self.is_settled(header.source, header.sequence):
                if (left := self.rejections.pop(header.source, 0) - 1) > 0:
                    self.rejections[header.source] = left
            case Kind.DELIVERED:
                self._settle(header.source, header.sequence)
            case Kind.REJECTED:
                self.rejections[header.source] = self.rejections.get(header.source, 0) + 1
                self._settle(header.source, header.sequence)

    def _skip_to(self, source: bytes, sequence: int) -> None:
        if sequence > self.mark(source):
            self.gaps.setdefault(source, []).append((self.mark(source) + 1, sequence))
            self.marks[source] = sequence

    def _reopen(self, source: bytes, sequence: int) -> None:
        if self.is_settled(source, sequence):
            gaps = self.gaps.setdefault(source, [])
            first = gaps.pop()[0] if gaps and gaps[-1][1] == sequence - 1 else sequence
            gaps.append((first, sequence))

    def _settle(self, source: bytes, sequence: int) -> None:
        if sequence > self.mark(source):
            self._skip_to(source, sequence - 1)  # only a damaged frame leaves a gap here
            self.marks[source] = sequence
            return
        left = [
            (low, high)
            for first, last in self.gaps.pop(source, ())
            for low, high in ((first, min(last, sequence - 1)), (max(first, sequence + 1), last))
            if low <= high
        ]
        if left:
            self.gaps[source] = left

    def encode(self) -> bytes:
        """The bytes of a ledger file."""
        checked = _VERSION.pack(LEDGER_FORMAT) + msgspec.msgpack.encode(self)
        return _PREFIX.pack(_MAGIC, zlib.crc32(checked)) + checked

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `DamagedFileError` or `NewerFormatError`."""
        checked = data[_PREFIX.size :]
        prefix = _PREFIX.pack(_MAGIC, zlib.crc32(checked))
        if len(checked) < _VERSION.size or not data.startswith(prefix):
            raise DamagedFileError("the ledger's checksum does not match")
        (version,) = _VERSION.unpack_from(checked)
        if version > LEDGER_FORMAT:
            raise NewerFormatError(f"the run has a ledger of format {version}: upgrade kifumill")
        try:
            return msgspec.msgpack.decode(checked[_VERSION.size :], type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedFileError(f"the ledger is malformed ({error})") from None
