"""The collector's side of the protocol, with no socket and no clock. For one thread.

`receive` answers at once whatever needs no disk. Batches wait for `settle`, which stores all that
have come with one fsync, and only then returns their acks.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import msgspec

from kifumill_core import wire
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.files import write_atomic
from kifumill_core.game import Game
from kifumill_core.records import decode_batch, read_header
from kifumill_core.run_folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.log import ShardLog
from kifumill_core.store.shards import aside_folder, lock_path
from trainer.collector_parcels import Parcels
from trainer.collector_report import CollectorReport, WorkerContact

log = logging.getLogger(__name__)

Peer = bytes
Check = Callable[[Game], None]

_ROUND_BYTES = 8 << 20
_ROUND_BATCHES = 1024
_RETRY_SECONDS = 1.0
_LOCK_SECONDS = 0.2
"""The longest that another writer keeps us from answering workers."""
_LOCKED_OUT_SECONDS = 5.0
_MAX_CONTACTS = 4096
_CONTACT_SECONDS = 3600.0


class Reception:
    def __init__(self, run: RunFolder, storage: StorageSettings, parcels: Parcels) -> None:
        self._run = run
        self._storage = storage
        self._parcels = parcels
        self._log = ShardLog(run, storage)
        self._report = CollectorReport()
        self._contacts: dict[str, WorkerContact] = {}  # the longest silent first
        self._waiting: list[tuple[Peer, wire.Deliver]] = []
        self._waiting_bytes = 0
        self._receipts: set[wire.BatchId] = set()
        self._failed_at = -_RETRY_SECONDS
        self._locked_out_since: float | None = None
        self._rejected_bytes = sum(
            path.stat().st_size for path in aside_folder(run).glob("rejected-*")
        )

    @property
    def is_full(self) -> bool:
        """Further batches are dropped until `settle`, and their senders try again."""
        return self._waiting_bytes >= _ROUND_BYTES or len(self._waiting) >= _ROUND_BATCHES

    def receive(self, peer: Peer, frame: bytes, now: float) -> wire.Reply | None:
        try:
            request = wire.decode_request(frame)
        except wire.WireError as error:
            if isinstance(error, wire.VersionError):
                self.refuse(f"a worker: {error}")
            else:
                self._report.malformed_messages += 1
                _warn_once(f"ignored a message: {error}")
            return wire.Malformed(str(error))
        if isinstance(request, wire.Fetch):
            return self._parcels.chunk(request, now)
        if isinstance(request, wire.Hello) and not request.run:
            return self._welcome()
        if request.run != self._run.id:
            self.refuse(wire.one_line(f"{request.worker}: its spool is of run {request.run}"))
            return wire.WrongRun(self._run.id)
        contact = self._contact(request.worker, now)
        if isinstance(request, wire.Hello):
            contact.report = request.report
            self._note_receipt(request.receipt)
            return self._welcome()
        if not self.is_full:
            self._waiting.append((peer, request))
            self._waiting_bytes += len(request.batch)
        return None

    def refuse(self, whom: str) -> None:
        self._report.refusals += 1
        _warn_once(f"refused {whom}")

    def pause(self, reason: str) -> None:
        """Say why nothing can be stored, until something is."""
        if (reason := wire.one_line(reason)) != self._report.paused:
            log.error("%s; workers keep their games until that is put right", reason)
        self._report.paused = reason

    def settle(self, check: Check, now: float) -> list[tuple[Peer, wire.Ack]]:
        """Store the waiting batches. When the disk fails they are dropped, to be sent again."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not (waiting or self._receipts) or 0 <= now - self._failed_at < _RETRY_SECONDS:
            return []
        stored: list[wire.Deliver] = []
        try:
            with self._log.transaction(_LOCK_SECONDS):
                self._locked_out_since = None
                for receipt in self._receipts:
                    self._record_missing(receipt.stream, receipt.sequence)
                acks = [(peer, self._settle(each, check, stored)) for peer, each in waiting]
        except BlockingIOError:
            self._waiting = waiting
            self._waiting_bytes = sum(len(delivery.batch) for _, delivery in waiting)
            self._note_lockout(now)
            return []
        except OSError as error:
            self.pause(f"cannot write to {self._run.shards}: {error.strerror or error}")
            self._failed_at = now
            return []
        self._receipts.clear()
        self._count(stored, now)
        return [(peer, ack) for peer, ack in acks if ack]

    def report(self, now: float) -> CollectorReport:
        with suppress(OSError), self._log.transaction(0):  # which takes in other writers' games
            ledger = self._log.ledger
            self._report.games, self._report.positions = ledger.games, ledger.positions
            self._report.rejected_batches = ledger.rejected_batches
            self._report.missing_batches = ledger.missing_batches
        newest = self._parcels.newest
        return msgspec.structs.replace(
            self._report,
            time=now,
            generation=newest.generation if newest else None,
            workers=sorted(self._contacts.values(), key=lambda contact: contact.name),
        )

    def _welcome(self) -> wire.Welcome:
        generation, model = self._parcels.newest or (0, None)
        trouble = self._report.paused, self._report.missing_batches
        return wire.Welcome(self._run.id, self._parcels.assignment, model, generation, *trouble)

    def _contact(self, worker: str, now: float) -> WorkerContact:
        name = wire.one_line(worker)
        contact = self._contacts[name] = self._contacts.pop(name, WorkerContact(name))
        contact.last_contact = now
        quietest = next(iter(self._contacts.values()))
        if len(self._contacts) > _MAX_CONTACTS or now - quietest.last_contact > _CONTACT_SECONDS:
            del self._contacts[quietest.name]
        return contact

    def _note_receipt(self, receipt: wire.BatchId | None) -> None:
        unknown = receipt and receipt.sequence > self._log.ledger.mark(receipt.stream)
        if receipt and unknown and len(self._receipts) < _ROUND_BATCHES:
            self._receipts.add(receipt)

    def _settle(
        self, delivery: wire.Deliver, check: Check, stored: list[wire.Deliver]
    ) -> wire.Ack | None:
        ledger, stream, sequence = self._log.ledger, delivery.id.stream, delivery.id.sequence
        if delivery.oldest == sequence:
            self._record_missing(stream, sequence - 1)
        if sequence > ledger.mark(stream) + 1:
            return None  # an earlier one was lost on the way, and will be sent again
        rejection = ""
        if sequence <= ledger.mark(stream) and not ledger.is_missing(stream, sequence):
            self._report.duplicate_batches += 1
            if stream in ledger.rejections:  # its sender must not take a reject for an ack
                rejection = _fault_of(delivery.batch, check)
        elif rejection := _fault_of(delivery.batch, check):
            self._reject(delivery, rejection)
        else:
            self._log.add(Kind.DELIVERED, delivery.batch, stream, sequence)
            stored.append(delivery)
        return wire.Ack(delivery.id, _game_count(delivery.batch), rejection)

    def _record_missing(self, stream: bytes, last: int) -> None:
        """The sender no longer has the batches up to `last`: waiting for them would never end."""
        first = self._log.ledger.mark(stream) + 1
        if first <= last:
            self._log.add(Kind.MISSING, source=stream, sequence=last)
            log.error(
                "batches %d to %d of stream %s have left their spool but are not in this run, "
                "which was rolled back or damaged: restore a copy of that spool to get them back",
                *(first, last, stream.hex()),
            )

    def _reject(self, delivery: wire.Deliver, reason: str) -> None:
        worker = wire.one_line(delivery.worker)
        log.warning("rejected batch %s from %s: %s", delivery.id, worker, reason)
        size = max(len(delivery.batch), 4096)  # even an empty file takes room
        if self._rejected_bytes + size <= self._storage.rejected_mb * 2**20:
            aside_folder(self._run).mkdir(exist_ok=True)
            write_atomic(aside_folder(self._run) / f"rejected-{delivery.id}.kmb", delivery.batch)
            self._rejected_bytes += size
        self._log.add(Kind.REJECTED, source=delivery.id.stream, sequence=delivery.id.sequence)

    def _note_lockout(self, now: float) -> None:
        if self._locked_out_since is None:
            self._locked_out_since = now
        elif now - self._locked_out_since >= _LOCKED_OUT_SECONDS:
            self.pause(
                f"another process keeps holding {lock_path(self._run)}: "
                "resume or end the `import`, `generate` or `verify` that is suspended"
            )

    def _count(self, stored: list[wire.Deliver], now: float) -> None:
        for delivery in stored:
            contact, header = self._contact(delivery.worker, now), read_header(delivery.batch)
            contact.games += header.games
            contact.positions += header.positions
        if stored and self._report.paused:
            log.warning("storing games again")
            self._report.paused = ""


def _fault_of(batch: bytes, check: Check) -> str:
    try:
        for game in decode_batch(batch):
            check(game)
    except ValueError as error:
        return wire.one_line(str(error)) or "the batch is not valid"
    return ""


def _game_count(batch: bytes) -> int:
    try:
        return read_header(batch).games
    except ValueError:
        return 0


@lru_cache(maxsize=256)  # a peer that is wrong is wrong several times a second
def _warn_once(text: str) -> None:
    log.warning("%s", text)
