"""The messages between workers and the collector. Each is one ZeroMQ frame.

A frame is a magic number, the protocol's number, a CRC-32 and a MessagePack body. The first two
never move, so that each side can name the other's protocol. The checksum covers the rest of the
frame, so that damage on the way can never pass for another batch's id or ack.

Both sides must have the same `PROTOCOL`. Raise it for any change to a message, and for a new format
of game batch.
"""

import hashlib
import zlib
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from kifumill_core.records.game import Opening
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import printable

PROTOCOL = 2
MAX_MESSAGE_BYTES = 16 << 20
"""ZeroMQ cuts the connection beyond this. It leaves room to reject an oversized batch by name."""
MAX_CONTROL_BYTES = 16 << 10
"""For a message that carries no games, chunk or start positions."""
MAX_DOWNLOAD_BYTES = 2 << 30
CHUNK_BYTES = 128 << 10
MAX_TEXT = 400
MAX_STREAMS = 256
"""In an audit, or in the answer to one."""
MAX_ROOTS = 1024
"""In one answer. That many of the longest openings still fit in a message."""

_MAGIC = b"KMW\x00"
_PREFIX = _MAGIC + PROTOCOL.to_bytes(2, "little")
_HEADER_BYTES = len(_PREFIX) + 4

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Serial = Annotated[int, Meta(ge=1, le=1 << 62)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]


class WireError(KifumillError):
    """Bytes that are not a message."""


class VersionError(WireError):
    """A message of another protocol version."""


class GameBatchId(msgspec.Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """A spool begins a new stream whenever it is opened, and numbers its batches from 1."""

    stream: Annotated[bytes, Meta(min_length=16, max_length=16)]
    sequence: Serial

    def __str__(self) -> str:
        return f"{self.stream.hex()}-{self.sequence}"


class FileOffer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file that a worker may download in chunks: a model, or the assignment."""

    sha256: Digest
    size: Annotated[int, Meta(ge=1, le=MAX_DOWNLOAD_BYTES)]

    @classmethod
    def of(cls, data: bytes) -> Self:
        """The offer of a file that holds `data`."""
        return cls(hashlib.sha256(data).digest(), len(data))


class Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """Its class's name travels in the field `type`."""


class Hello(Message, frozen=True):
    """Sent again and again. With no `run`, it only asks which run this is."""

    run: Text = ""
    worker: Text = ""
    receipt: GameBatchId | None = None
    """The last batch that was acknowledged. A run that lacks it has been rolled back."""
    report: WorkerReport = msgspec.field(default_factory=WorkerReport)


class Deliver(Message, frozen=True):
    """One game batch, which is sent until it is answered with an `Ack`."""

    run: Text
    worker: Text
    id: GameBatchId
    oldest: Serial
    """The stream's first batch that the spool still holds."""
    batch: bytes


class Fetch(Message, frozen=True):
    """Asks for the `Chunk` at `offset` of an offered file."""

    sha256: Digest
    offset: Count


class Audit(Message, frozen=True):
    """Asks whether the run still has what it acknowledged."""

    run: Text
    receipts: Annotated[list[GameBatchId], Meta(max_length=MAX_STREAMS)]
    """The last batch that has left the spool, for each of its latest streams."""


class AskRoots(Message, frozen=True):
    """Asks for start positions. It is sent again, as it is, until its `Roots` come."""

    run: Text
    book: Text
    spool: Text
    session: Text
    """Drawn anew whenever the worker begins on a book."""
    serial: Serial
    """Counts the session's requests."""
    count: Annotated[int, Meta(ge=0, le=MAX_ROOTS)]
    keep: list[tuple[Count, Count]] | None = None
    """If given, the spool gives back all its unused roots but these spans."""


class Roots(Message, frozen=True):
    """The answer to `AskRoots`. It may hold fewer than were asked for."""

    session: Text
    serial: Serial
    roots: Annotated[list[tuple[Count, Opening]], Meta(max_length=MAX_ROOTS)]
    """Each with its number in the book."""
    is_last: bool = False
    """Whether the book has no more to give."""
    elsewhere: Count = 0
    """With `is_last`: the unused roots that other spools hold."""


class Welcome(Message, frozen=True):
    """The answer to a `Hello`: the run, and the files that it offers now."""

    run: Text
    assignment: FileOffer
    model: FileOffer | None
    generation: Annotated[int, Meta(ge=0, lt=1 << 31)]
    paused: Text = ""
    """Why nothing can be stored just now."""
    missing_batches: int = 0


class Ack(Message, frozen=True):
    """These bytes are stored, or else rejected for the reason given."""

    id: GameBatchId
    games: Count
    rejection: Text = ""


class Missing(Message, frozen=True):
    """The batches of an audit's streams that the run lacks, each span as its first and its last."""

    spans: Annotated[list[tuple[GameBatchId, Serial]], Meta(max_length=MAX_STREAMS)]


class Chunk(Message, frozen=True):
    """A piece of an offered file."""

    sha256: Digest
    offset: Count
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
    """Empty when the file is no longer to be had."""


class WrongRun(Message, frozen=True):
    """The worker's spool belongs to another run."""

    run: Text
    """The one that this collector serves."""


class Malformed(Message, frozen=True):
    """The request could not be read."""

    reason: Text


Request = Hello | Deliver | Fetch | Audit | AskRoots
Reply = Welcome | Ack | Missing | Chunk | Roots | WrongRun | Malformed

_BULKY = Deliver, Chunk, AskRoots, Roots
_REQUESTS = msgspec.msgpack.Decoder(Request)
_REPLIES = msgspec.msgpack.Decoder(Reply)


def encode(message: object) -> bytes:
    """The frame of a message, or of an assignment."""
    body = msgspec.msgpack.encode(message)
    return _PREFIX + _checksum(body) + body


def decode_request(frame: bytes) -> Request:
    """A worker's message. Raises `WireError` if it is none."""
    return _decode_message(frame, _REQUESTS)


def decode_reply(frame: bytes) -> Reply:
    """A collector's message. Raises `WireError` if it is none."""
    return _decode_message(frame, _REPLIES)


def decode_frame(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    """The struct in a frame. Raises `VersionError` over another protocol, or else `WireError`."""
    if len(frame) < len(_PREFIX) or not frame.startswith(_MAGIC):
        raise WireError("this is not a kifumill message")
    version = int.from_bytes(frame[len(_MAGIC) : len(_PREFIX)], "little")
    body = memoryview(frame)[_HEADER_BYTES:]
    # If the checksum fits our own protocol's number, another number in the frame is only damage.
    fits = frame[len(_PREFIX) : _HEADER_BYTES] == _checksum(body)
    if version != PROTOCOL and not fits:
        raise VersionError(
            f"the other side speaks protocol {version} and this side protocol {PROTOCOL}: "
            "install the same kifumill on both"
        )
    if version != PROTOCOL or not fits:
        raise WireError("the message was damaged on its way")
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(one_line(f"malformed message: {error}")) from None


def one_line(text: str) -> str:
    """Text from a peer, or for one, made fit for a message and for a log."""
    return printable(text[:MAX_TEXT])


def _decode_message(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if len(frame) > MAX_MESSAGE_BYTES:
        raise WireError(f"the message is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
    message = decode_frame(frame, decoder)
    if len(frame) > MAX_CONTROL_BYTES and not isinstance(message, _BULKY):
        raise WireError(f"the message is over the limit of {MAX_CONTROL_BYTES:,} bytes")
    return message


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(_PREFIX)).to_bytes(4, "little")
