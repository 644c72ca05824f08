"""The messages between workers and the collector. Each is one ZeroMQ frame.

A frame is a magic number, the protocol version and a MessagePack body. The first two never change,
so that each side can name the other's version.
"""

import hashlib
import struct
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.errors import KifumillError
from kifumill_core.game import Opening

PROTOCOL = 1
MAX_MESSAGE_BYTES = 16 << 20
"""ZeroMQ cuts the connection beyond this. It leaves room to reject an oversized batch by name."""
MAX_CONTROL_BYTES = 16 << 10
"""For a message that carries neither a batch nor a chunk."""
MAX_PARCEL_BYTES = 2 << 30
CHUNK_BYTES = 128 << 10
MAX_TEXT = 400

_PREFIX = struct.Struct("<4sH")
_MAGIC = b"KMW\x00"

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Serial = Annotated[int, Meta(ge=1, le=1 << 62)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Report = dict[str, float | int | str | bool | None]


class WireError(KifumillError):
    """Bytes that are not a message."""


class VersionError(WireError):
    """A message of another protocol version."""


class BatchId(msgspec.Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """A spool begins a new stream whenever it is opened, and numbers its batches from 1."""

    stream: Annotated[bytes, Meta(min_length=16, max_length=16)]
    sequence: Serial

    def __str__(self) -> str:
        return f"{self.stream.hex()}-{self.sequence}"


class Parcel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Something that a worker may pull in chunks."""

    sha256: Digest
    size: Annotated[int, Meta(ge=1, le=MAX_PARCEL_BYTES)]

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).digest(), len(data))


class Assignment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a run wants its games played. It travels as a parcel, since openings may be many."""

    search: SearchSettings
    selfplay: SelfPlaySettings
    openings: tuple[Opening, ...] = ()


class Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Hello(Message, frozen=True):
    """Sent again and again. With no `run`, it only asks which run this is."""

    run: Text = ""
    worker: Text = ""
    receipt: BatchId | None = None
    """The last batch that was acknowledged. A run that lacks it has been rolled back."""
    report: Annotated[Report, Meta(max_length=64)] = {}


class Deliver(Message, frozen=True):
    run: Text
    worker: Text
    id: BatchId
    oldest: Serial
    """The stream's first batch that the spool still holds."""
    batch: bytes


class Fetch(Message, frozen=True):
    sha256: Digest
    offset: Count


class Welcome(Message, frozen=True):
    run: Text
    assignment: Parcel
    model: Parcel | None
    generation: Annotated[int, Meta(ge=0, lt=1 << 31)]
    paused: Text = ""
    """Why nothing can be stored just now."""
    missing_batches: int = 0


class Ack(Message, frozen=True):
    """The batch is settled for good: stored, or else rejected for the reason given."""

    id: BatchId
    games: Count
    rejection: Text = ""


class Chunk(Message, frozen=True):
    sha256: Digest
    offset: Count
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
    """Empty when the parcel is no longer to be had."""


class WrongRun(Message, frozen=True):
    run: Text
    """The one that this collector serves."""


class Malformed(Message, frozen=True):
    reason: Text


Request = Hello | Deliver | Fetch
Reply = Welcome | Ack | Chunk | WrongRun | Malformed

_REQUESTS = msgspec.msgpack.Decoder(Request)
_REPLIES = msgspec.msgpack.Decoder(Reply)
_ASSIGNMENTS = msgspec.msgpack.Decoder(Assignment)


def encode(message: Message | Assignment) -> bytes:
    return _PREFIX.pack(_MAGIC, PROTOCOL) + msgspec.msgpack.encode(message)


def decode_request(frame: bytes) -> Request:
    return _decode_message(frame, _REQUESTS)


def decode_reply(frame: bytes) -> Reply:
    return _decode_message(frame, _REPLIES)


def decode_assignment(data: bytes) -> Assignment:
    return _decode(data, _ASSIGNMENTS)


def one_line(text: str) -> str:
    """Text from a peer, or for one, made fit for a message and for a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:MAX_TEXT])


def _decode_message(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if len(frame) > MAX_MESSAGE_BYTES:
        raise WireError(f"the message is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
    message = _decode(frame, decoder)
    if len(frame) > MAX_CONTROL_BYTES and not isinstance(message, Deliver | Chunk):
        raise WireError(f"the message is over the limit of {MAX_CONTROL_BYTES:,} bytes")
    return message


def _decode(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if len(frame) < _PREFIX.size or not frame.startswith(_MAGIC):
        raise WireError("this is not a kifumill message")
    _, version = _PREFIX.unpack_from(frame)
    if version != PROTOCOL:
        raise VersionError(
            f"the other side speaks protocol {version} and this side protocol {PROTOCOL}: "
            "install the same kifumill on both"
        )
    try:
        return decoder.decode(memoryview(frame)[_PREFIX.size :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(one_line(f"malformed message: {error}")) from None
