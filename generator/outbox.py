"""A spool's batches that await their acks: one file each, in one folder for each stream.

Every opening begins a new stream with a random id. So no batch's identity is ever used twice, even
by a spool that was copied or restored from a backup. The spool's thread writes and publishes
batches, and the uplink's thread reads and settles them.
"""

import logging
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from kifumill_core.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.records import MAX_BATCH_BYTES
from kifumill_core.wire import BatchId

log = logging.getLogger(__name__)

_BATCH_NAME = re.compile(r"([0-9a-f]{32})/(?!0{12})([0-9]{12})\.kmb")


class Outbox:
    def __init__(self, spool: Path, keep_delivered: bool = False) -> None:
        self._spool = spool
        self._folder = spool / "outbox"
        self._keep_delivered = keep_delivered
        self._next = BatchId(secrets.token_bytes(16), 1)
        self._lock = threading.Lock()
        self._sizes: dict[BatchId, int] = {}  # each stream's batches in order
        self.size = 0
        """Bytes."""
        self.on_publish: Callable[[], None] = lambda: None
        self.receipt = _read_receipt(spool / "receipt")
        self._folder.mkdir(exist_ok=True)
        for stream in sorted(self._folder.iterdir()):
            self._take_stock(stream)

    def __len__(self) -> int:
        return len(self._sizes)

    def write(self, batch: bytes) -> BatchId:
        """Make a batch durable. It is not sent until `publish`."""
        batch_id = self._next
        path = self._path(batch_id)
        if batch_id.sequence == 1:
            path.parent.mkdir(exist_ok=True)
            sync_folder(self._folder)
        write_atomic(path, batch)
        self._next = BatchId(batch_id.stream, batch_id.sequence + 1)
        return batch_id

    def publish(self, batch_id: BatchId) -> None:
        size = self._path(batch_id).stat().st_size
        with self._lock:
            self._sizes[batch_id] = size
            self.size += size
        self.on_publish()

    def first(self, count: int) -> list[tuple[BatchId, int]]:
        """The batches to send next, with their sizes. A stream's oldest comes before its others."""
        with self._lock:
            return list(islice(self._sizes.items(), count))

    def last_of_each_stream(self) -> list[BatchId]:
        with self._lock:
            return list({batch_id.stream: batch_id for batch_id in self._sizes}.values())

    def read(self, batch_id: BatchId) -> bytes:
        """Whatever the file holds. If that is no batch, the collector rejects and counts it."""
        try:
            with self._path(batch_id).open("rb") as file:
                return file.read(min(self._sizes[batch_id], MAX_BATCH_BYTES + 1))
        except FileNotFoundError:
            log.error("%s has vanished from the spool", self._path(batch_id))
            return b""

    def settle(self, batch_id: BatchId, rejected: bool) -> bool:
        """Let a batch go on its ack. False if it has gone already."""
        if batch_id not in self._sizes:
            return False
        path = self._path(batch_id)
        with suppress(FileNotFoundError):
            if rejected or self._keep_delivered:
                kept = self._spool / ("rejected" if rejected else "delivered") / path.parent.name
                kept.mkdir(parents=True, exist_ok=True)
                path.replace(kept / path.name)
            else:
                path.unlink()
        with self._lock:
            self.size -= self._sizes.pop(batch_id)
        if batch_id.stream != self._next.stream:
            _remove_if_empty(path.parent)
        self.receipt = batch_id
        with suppress(OSError):  # on a full disk, acks are what makes room
            write_atomic(self._spool / "receipt", msgspec.json.encode(batch_id), durable=False)
        return True

    def take_over(self, other: "Outbox") -> None:
        """Move another spool's batches here. A stream moves in one step, so it is never split."""
        for last in other.last_of_each_stream():
            name = last.stream.hex()
            if not (self._folder / name).exists():
                (other._folder / name).rename(self._folder / name)
                self._take_stock(self._folder / name)

    def close(self) -> None:
        _remove_if_empty(self._path(self._next).parent)

    def _path(self, batch_id: BatchId) -> Path:
        return self._folder / batch_id.stream.hex() / f"{batch_id.sequence:012d}.kmb"

    def _take_stock(self, stream: Path) -> None:
        remove_drafts(stream)
        for path in sorted(stream.glob("*.kmb")):
            if match := _BATCH_NAME.fullmatch(f"{stream.name}/{path.name}"):
                self.publish(BatchId(bytes.fromhex(match[1]), int(match[2])))
            else:
                log.warning("%s is not named like a batch, and will not be sent", path)
        _remove_if_empty(stream)


def _read_receipt(path: Path) -> BatchId | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=BatchId)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
