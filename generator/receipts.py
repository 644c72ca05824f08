"""How far each of a spool's streams has been acknowledged. A run that has less was rolled back."""

from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill_core.files import write_atomic
from kifumill_core.records import NewerFormatError
from kifumill_core.stored import MALFORMED
from kifumill_core.wire import MAX_STREAMS, BatchId

RECEIPTS_FORMAT = 1


class _Saved(msgspec.Struct):
    format: int
    receipts: list[BatchId] = []


class Receipts:
    """`receipt` is rewritten at each ack, and `receipts.json` when the stream changes."""

    def __init__(self, spool: Path) -> None:
        self.last: BatchId | None = None
        self._streams: dict[bytes, BatchId] = {}  # the latest last
        with suppress(FileNotFoundError, *MALFORMED):
            saved = msgspec.json.decode((spool / "receipts.json").read_bytes(), type=_Saved)
            if saved.format > RECEIPTS_FORMAT:
                raise NewerFormatError(f"{spool} has receipts of a newer format: upgrade kifumill")
            self._streams = {receipt.stream: receipt for receipt in saved.receipts[-MAX_STREAMS:]}
        with suppress(FileNotFoundError, *MALFORMED):
            self.note(msgspec.json.decode((spool / "receipt").read_bytes(), type=BatchId))
        self._saved_at: bytes | None = self.last.stream if self.last else None

    def all(self) -> list[BatchId]:
        return list(self._streams.values())

    def note(self, batch_id: BatchId) -> None:
        self.last = max(batch_id, self._streams.pop(batch_id.stream, batch_id))
        self._streams[batch_id.stream] = self.last
        if len(self._streams) > MAX_STREAMS:
            del self._streams[next(iter(self._streams))]

    def save(self, spool: Path, everything: bool = False) -> None:
        if self.last is None:
            return
        with suppress(OSError):  # on a full disk, acks are what makes room
            if everything or self.last.stream != self._saved_at:
                saved = msgspec.json.encode(_Saved(RECEIPTS_FORMAT, self.all()))
                write_atomic(spool / "receipts.json", saved, durable=False)
                self._saved_at = self.last.stream
            write_atomic(spool / "receipt", msgspec.json.encode(self.last), durable=False)
