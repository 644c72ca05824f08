"""How far each of a spool's streams has been acknowledged. A run that has less was rolled back."""

from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill_core.system.versioned_json import read_stored, write_stored
from kifumill_core.transport.wire import MAX_STREAMS, GameBatchId

RECEIPTS_FORMAT = 1


class _Saved(msgspec.Struct):
    format: int
    receipts: list[GameBatchId] = []


class Receipts:
    """`receipt` is rewritten at each ack, and `receipts.json` when the stream changes."""

    def __init__(self, spool: Path) -> None:
        self.last: GameBatchId | None = None
        self._streams: dict[bytes, GameBatchId] = {}  # the latest last
        if saved := read_stored(spool / "receipts.json", _Saved, RECEIPTS_FORMAT):
            self._streams = {receipt.stream: receipt for receipt in saved.receipts[-MAX_STREAMS:]}
        # This file has no version of its own: that of receipts.json stands for it.
        with suppress(FileNotFoundError, ValueError, RecursionError, msgspec.DecodeError):
            self.note(msgspec.json.decode((spool / "receipt").read_bytes(), type=GameBatchId))
        self._saved_at: bytes | None = self.last.stream if self.last else None

    def all(self) -> list[GameBatchId]:
        """The last acknowledged game batch of each stream, the latest stream last."""
        return list(self._streams.values())

    def note(self, batch_id: GameBatchId) -> None:
        """Record an ack in memory."""
        self.last = max(batch_id, self._streams.pop(batch_id.stream, batch_id))
        self._streams[batch_id.stream] = self.last
        if len(self._streams) > MAX_STREAMS:
            del self._streams[next(iter(self._streams))]

    def save(self, spool: Path, everything: bool = False) -> None:
        """Write the latest receipt, and the others too if `everything` or the stream is new."""
        if self.last is None:
            return
        with suppress(OSError):  # on a full disk, acks are what makes room
            if everything or self.last.stream != self._saved_at:
                saved = _Saved(RECEIPTS_FORMAT, self.all())
                write_stored(spool / "receipts.json", saved, durable=False)
                self._saved_at = self.last.stream
            write_stored(spool / "receipt", self.last, durable=False)
