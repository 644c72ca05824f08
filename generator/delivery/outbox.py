"""A spool's game batches that await their acks: one file each, in one folder for each stream.

Every opening begins a new stream with a random id. So no batch's identity is ever used twice, even
by a spool that was copied or restored from a backup. The spool's thread writes and publishes
batches, and the uplink's thread reads and settles them.

New batches are also kept in memory until their ack, so they outlive a restore of the folder.
"""

import logging
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from generator.delivery.receipts import Receipts
from kifumill_core.records.game_batch import MAX_GAME_BATCH_BYTES
from kifumill_core.system.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.transport.wire import GameBatchId

log = logging.getLogger(__name__)

_BATCH_NAME = re.compile(r"([0-9a-f]{32})/(?!0{12})([0-9]{12})\.kmb")
_COPY_BYTES = 64 << 20


class Outbox:
    """The folder `outbox` under `spool`. Its length is the game batches that await their ack."""

    def __init__(self, spool: Path, keep_delivered: bool = False) -> None:
        self.spool = spool
        self._keep_delivered = keep_delivered
        self._next = GameBatchId(secrets.token_bytes(16), 1)
        self._lock = threading.RLock()
        self._sizes: dict[GameBatchId, int] = {}  # each stream's batches in order
        self._written: tuple[GameBatchId, bytes] | None = None
        self._copies: dict[GameBatchId, bytes] = {}
        self._copied_bytes = 0
        self._strays: set[Path] = set()
        self.size = 0
        """Bytes."""
        self.on_publish: Callable[[], None] = lambda: None
        self.is_in_place: Callable[[], bool] = lambda: True
        """False while the spool's path shows something else, which must then be left alone."""
        self.receipts = Receipts(spool)
        for stream in self._folder.glob("*/"):
            remove_drafts(stream)
        self.take_stock()

    def __len__(self) -> int:
        return len(self._sizes)

    def all_receipts(self) -> list[GameBatchId]:
        """The last acknowledged game batch of each recent stream."""
        with self._lock:
            return self.receipts.all()

    def write(self, batch: bytes) -> GameBatchId:
        """Make a batch durable. It is not sent until `publish`."""
        self.put(self._next, batch)
        return self.hold(batch)

    def hold(self, batch: bytes) -> GameBatchId:
        """As `write`, but in memory only."""
        with self._lock:
            batch_id = self._next
            self._next = GameBatchId(batch_id.stream, batch_id.sequence + 1)
            self._written = batch_id, batch
        return batch_id

    def put(self, batch_id: GameBatchId, batch: bytes) -> None:
        """Write a game batch's file under a given identity."""
        path = self._path(batch_id)
        if not path.parent.is_dir():
            path.parent.mkdir()
            sync_folder(self._folder)
        write_atomic(path, batch)

    def publish(self, batch_id: GameBatchId) -> None:
        """Let the uplink send a game batch that was written or held."""
        with self._lock:
            if self._written and self._written[0] == batch_id:
                (_, batch), self._written = self._written, None
                size = len(batch)
                if self._copied_bytes < _COPY_BYTES or not self._path(batch_id).exists():
                    self._copies[batch_id] = batch
                    self._copied_bytes += size
            else:
                size = self._path(batch_id).stat().st_size
            self._sizes[batch_id] = size
            self.size += size
        self.on_publish()

    def first(self, count: int) -> list[tuple[GameBatchId, int]]:
        """The batches to send next, with their sizes. A stream's oldest comes before its others."""
        with self._lock:
            return list(islice(self._sizes.items(), count))

    def last_of_each_stream(self) -> list[GameBatchId]:
        """The newest game batch that each stream has here."""
        with self._lock:
            return list({batch_id.stream: batch_id for batch_id in self._sizes}.values())

    def read(self, batch_id: GameBatchId) -> bytes:
        """Whatever the file holds, or OSError. If that is no batch, the collector rejects it."""
        if copy := self._copies.get(batch_id):
            return copy
        with self._path(batch_id).open("rb") as file:
            return file.read(MAX_GAME_BATCH_BYTES + 1)

    def copies(self) -> dict[GameBatchId, bytes]:
        """The batches in memory whose files are not to be seen."""
        with self._lock:
            return {each: data for each, data in self._copies.items() if not self._has(each)}

    def settle(self, batch_id: GameBatchId, rejected: bool) -> bool:
        """Let a batch go on its ack. False if it has gone already.

        A file that is out of reach stays, and is sent once more when it is next seen.
        """
        with self._lock:
            if batch_id not in self._sizes:
                return False
            self.receipts.note(batch_id)
            if self.is_in_place():
                self.receipts.save(self.spool)
                with suppress(FileNotFoundError):
                    self._remove(batch_id, rejected)
            self._forget(batch_id)
        return True

    def take_stock(self) -> None:
        """List the folder again, as files may have come or gone. Never call it during a `write`."""
        with self._lock:
            self._folder.mkdir(exist_ok=True)
            found = set(self._list())
            if not self.is_in_place():
                return
            vanished = sorted(self._sizes.keys() - found - self._copies.keys())
            for batch_id in vanished:
                self._forget(batch_id)
                self.receipts.note(batch_id)  # so that the trainer counts it as missing
            if vanished:
                log.error(
                    "%d batches have vanished from the spool, such as %s: they are sent if they "
                    "come back",
                    *(len(vanished), self._path(vanished[0])),
                )
            for batch_id in sorted(self._copies.keys() - found):
                self.put(batch_id, self._copies[batch_id])
            if new := sorted(filter(self._may_send, found - self._sizes.keys())):
                try:
                    for batch_id in new:
                        self.publish(batch_id)
                finally:
                    self._sizes = dict(sorted(self._sizes.items(), key=self._turn))

    def take_over(self, other: "Outbox") -> None:
        """Move another spool's batches here. `take_stock` then finds them."""
        with self._lock:
            for last in other.last_of_each_stream():
                theirs, ours = other._path(last).parent, self._path(last).parent
                if ours.exists():
                    self._move_in(theirs.glob("*.kmb"), ours)
                else:
                    theirs.rename(ours)

    def bring_back(self, spans: Iterable[tuple[GameBatchId, int]]) -> int:
        """Move here those of the batches that `delivered` has kept. `take_stock` finds them."""
        count = 0
        with self._lock:
            for first, last in spans:
                kept = (self.spool / "delivered" / first.stream.hex()).glob("*.kmb")
                numbers = range(first.sequence, last + 1)
                wanted = [
                    each for each in kept if each.stem.isdigit() and int(each.stem) in numbers
                ]
                self._move_in(wanted, self._path(first).parent)
                count += len(wanted)
        return count

    def close(self) -> None:
        _remove_if_empty(self._path(self._next).parent)

    @property
    def _folder(self) -> Path:
        return self.spool / "outbox"

    def _path(self, batch_id: GameBatchId) -> Path:
        return self._folder / batch_id.stream.hex() / f"{batch_id.sequence:012d}.kmb"

    def _has(self, batch_id: GameBatchId) -> bool:
        with suppress(OSError):
            return self._path(batch_id).exists()
        return False

    def _turn(self, entry: tuple[GameBatchId, int]) -> tuple[bool, bytes, int]:
        return entry[0].stream == self._next.stream, entry[0].stream, entry[0].sequence

    def _may_send(self, batch_id: GameBatchId) -> bool:
        """False for a batch of our stream that is unpublished, or was left by a failed write."""
        unsent = self._written[0] if self._written else self._next
        return batch_id.stream != unsent.stream or batch_id.sequence < unsent.sequence

    def _list(self) -> Iterable[GameBatchId]:
        for stream in list(self._folder.iterdir()):
            for path in _batch_files(stream):
                if match := _BATCH_NAME.fullmatch(f"{stream.name}/{path.name}"):
                    yield GameBatchId(bytes.fromhex(match[1]), int(match[2]))
                elif path not in self._strays:
                    self._strays.add(path)
                    log.warning("%s is not named like a batch, and will not be sent", path)
            if stream.name != self._next.stream.hex():
                _remove_if_empty(stream)

    def _remove(self, batch_id: GameBatchId, rejected: bool) -> None:
        path = self._path(batch_id)
        if rejected or self._keep_delivered:
            kept = self.spool / ("rejected" if rejected else "delivered")
            kept.mkdir(exist_ok=True)
            self._move_in([path], kept / path.parent.name)
        else:
            path.unlink()
        if batch_id.stream != self._next.stream:
            _remove_if_empty(path.parent)

    def _forget(self, batch_id: GameBatchId) -> None:
        self.size -= self._sizes.pop(batch_id)
        self._copied_bytes -= len(self._copies.pop(batch_id, b""))

    @staticmethod
    def _move_in(paths: Iterable[Path], folder: Path) -> None:
        for path in list(paths):
            folder.mkdir(exist_ok=True)
            path.replace(folder / path.name)


def _batch_files(stream: Path) -> list[Path]:
    """`glob` would show a folder that cannot be read as empty, and its batches as vanished."""
    try:
        return [path for path in stream.iterdir() if path.suffix == ".kmb"]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
