"""The messages between workers and the collector. Each is one ZeroMQ frame.

A frame is a magic number, the protocol version and a MessagePack body. The first two never change,
so that each side can name the other's version.

A checked frame is one of those behind another magic number and a CRC-32, so that damage on the way
can never pass for another batch's id or ack. A worker offers checks in its Hello's report, a
collector that knows them answers with a checked frame, and both then keep to them. `Audit` and its
like pass only between such peers.

Messages can grow. A reader names a field that it does not know in its log, and reads past it. A
field that older peers must not miss needs a new `PROTOCOL`. The first release refuses unknown
fields, so a new one is sent only to a peer that has shown that it knows it.
"""

import hashlib
import logging
import struct
import zlib
from collections.abc import Iterable
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from kifumill_core.records.game import Opening
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import warn_once

PROTOCOL = 1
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
OFFERS_CHECKS = "checked_frames"

_PREFIX = struct.Struct("<4sH")
_MAGIC = b"KMW\x00"
_CHECK = struct.Struct("<4sI")
_CHECK_MAGIC = b"kmc\xc3"

Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Serial = Annotated[int, Meta(ge=1, le=1 << 62)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Report = dict[str, float | int | str | bool | None]

log = logging.getLogger(__name__)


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


class Message(msgspec.Struct, frozen=True, tag=True):
    """Its class's name travels in the field `type`."""


class Hello(Message, frozen=True):
    """Sent again and again. With no `run`, it only asks which run this is."""

    run: Text = ""
    worker: Text = ""
    receipt: GameBatchId | None = None
    """The last batch that was acknowledged. A run that lacks it has been rolled back."""
    report: Annotated[Report, Meta(max_length=64)] = {}
    """The fields of a `WorkerReport`, and `OFFERS_CHECKS`."""

    @classmethod
    def of(cls, run: str, worker: str, receipt: GameBatchId | None, report: WorkerReport) -> Self:
        """A worker's greeting, with its texts cut to fit."""
        fields = {
            key: one_line(value) if isinstance(value, str) else value
            for key, value in msgspec.structs.asdict(report).items()
        }
        return cls(run, worker, receipt, {**fields, OFFERS_CHECKS: True})

    def worker_report(self) -> WorkerReport:
        """The report, without the fields that this release does not know."""
        _note_unknown(
            "report", self.report.keys() - {*WorkerReport.__struct_fields__, OFFERS_CHECKS}
        )
        try:
            return msgspec.convert(self.report, WorkerReport)
        except msgspec.ValidationError:
            return WorkerReport(state="sends a report of another version")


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


class Deferred(Message, frozen=True):
    """The batch may well be sound, but this trainer cannot take it. It stays in its spool."""

    id: GameBatchId
    reason: Text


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
Reply = Welcome | Ack | Deferred | Missing | Chunk | Roots | WrongRun | Malformed

_BULKY = Deliver, Chunk, AskRoots, Roots
_REQUESTS = msgspec.msgpack.Decoder(Request)
_REPLIES = msgspec.msgpack.Decoder(Reply)
_FIELDS = msgspec.msgpack.Decoder(dict[str, msgspec.Raw])


def encode(message: msgspec.Struct, checked: bool = False) -> bytes:
    """One frame. `checked` is for a peer that knows checked frames."""
    frame = _PREFIX.pack(_MAGIC, PROTOCOL) + msgspec.msgpack.encode(message)
    return _CHECK.pack(_CHECK_MAGIC, zlib.crc32(frame)) + frame if checked else frame


def is_checked(frame: bytes) -> bool:
    """Whether the frame carries a checksum."""
    return frame.startswith(_CHECK_MAGIC)


def decode_request(frame: bytes) -> Request:
    """A worker's message. Raises `WireError` if it is none."""
    return _decode_message(frame, _REQUESTS)


def decode_reply(frame: bytes) -> Reply:
    """A collector's message. Raises `WireError` if it is none."""
    return _decode_message(frame, _REPLIES)


def decode_frame(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> tuple[Any, list[str]]:
    """The struct in an unchecked frame, and the names of the fields that it has no place for."""
    if len(frame) < _PREFIX.size or not frame.startswith(_MAGIC):
        raise WireError("this is not a kifumill message")
    _, version = _PREFIX.unpack_from(frame)
    if version != PROTOCOL:
        raise VersionError(
            f"the other side speaks protocol {version} and this side protocol {PROTOCOL}: "
            "install the same kifumill on both"
        )
    body = memoryview(frame)[_PREFIX.size :]
    try:
        value = decoder.decode(body)
        return value, sorted(_FIELDS.decode(body).keys() - {"type", *value.__struct_fields__})
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(one_line(f"malformed message: {error}")) from None


def one_line(text: str) -> str:
    """Text from a peer, or for one, made fit for a message and for a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:MAX_TEXT])


def _decode_message(frame: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if len(frame) > MAX_MESSAGE_BYTES:
        raise WireError(f"the message is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
    if was_checked := is_checked(frame):
        check, frame = frame[: _CHECK.size], frame[_CHECK.size :]
        if check != _CHECK.pack(_CHECK_MAGIC, zlib.crc32(frame)):
            raise WireError("the message was damaged on its way")
    message, unknown = decode_frame(frame, decoder)
    if len(frame) > MAX_CONTROL_BYTES and not isinstance(message, _BULKY):
        raise WireError(f"the message is over the limit of {MAX_CONTROL_BYTES:,} bytes")
    if unknown and not was_checked and isinstance(message, Deliver | Ack):
        # With no checksum, this may be a damaged name, as of an ack's `rejection`.
        raise WireError(one_line(f"malformed message: unknown field {unknown[0]}"))
    _note_unknown(type(message).__name__, unknown)
    return message


def _note_unknown(owner: str, names: Iterable[str]) -> None:
    for name in names:
        field = one_line(f"{owner}.{name}")
        warn_once(log, f"ignoring {field}, which a newer kifumill sends: upgrade this side")
