"""The collector's side of the protocol, with no socket and no clock. For one thread.

`receive` answers at once whatever needs no disk. Game batches wait for `settle`, which stores all
that have come with one fsync, and only then returns their acks.
"""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import decode_game_batch, read_header
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import CollectorReport, WorkerContact
from kifumill_core.store.frames import Kind
from kifumill_core.store.log import ShardLog
from kifumill_core.system.files import write_atomic
from kifumill_core.system.logs import warn_once
from kifumill_core.system.pauses import Pause
from kifumill_core.transport import wire
from trainer.collector.downloads import OfferedFiles

log = logging.getLogger(__name__)

Peer = bytes
Check = Callable[[Game], None]
_Stored = tuple[wire.Deliver, int]
"""A game batch, and its positions that can be trained on."""

_ROUND_BYTES = 8 << 20
_ROUND_BATCHES = 1024
_RETRY_SECONDS = 1.0
_LOCK_SECONDS = 0.2
"""The longest that another writer keeps us from answering workers."""
_LOCKED_OUT_SECONDS = 5.0
_MAX_CONTACTS = 4096
_CONTACT_SECONDS = 3600.0


class CollectorProtocol:
    """A `Peer` is ZeroMQ's name for a connection, and `now` is Unix time."""

    def __init__(self, run: RunFolder, storage: StorageSettings, files: OfferedFiles) -> None:
        self._run = run
        self._storage = storage
        self._files = files
        self.shard_log = ShardLog(run, storage)
        self._report = CollectorReport()
        self._pause = Pause("storing games")
        self._contacts: dict[str, WorkerContact] = {}  # the longest silent first
        self._waiting: list[tuple[Peer, wire.Deliver]] = []
        self._waiting_bytes = 0
        self.on_fetch: Callable[[Peer, wire.Fetch], None] | None = None
        """Takes the requests for chunks, which are otherwise answered at once."""
        self.on_ask_roots: Callable[[Peer, wire.AskRoots], None] | None = None
        """Takes the requests for start positions, if the run has a book to give them from."""
        self._receipts: set[wire.GameBatchId] = set()
        self._failed_at = -_RETRY_SECONDS
        self._waiting_since: float | None = None
        self._rejected_bytes = sum(path.stat().st_size for path in run.set_aside.glob("rejected-*"))

    @property
    def is_full(self) -> bool:
        """Further batches are dropped until `settle`, and their senders try again."""
        return self._waiting_bytes >= _ROUND_BYTES or len(self._waiting) >= _ROUND_BATCHES

    @property
    def is_held_up(self) -> bool:
        """Whether the last `settle` had to leave its batches waiting."""
        return self._waiting_since is not None

    def receive(self, peer: Peer, frame: bytes, now: float) -> wire.Reply | None:
        """Take a request. Gives its answer, unless that comes later or there is none."""
        try:
            request = wire.decode_request(frame)
        except wire.WireError as error:
            if isinstance(error, wire.VersionError):
                self.refuse(f"a worker: {error}")
            else:
                self._report.malformed_messages += 1
                warn_once(log, f"ignored a message: {error}")
            return wire.Malformed(str(error))
        if isinstance(request, wire.Fetch):
            return (
                self.on_fetch(peer, request) if self.on_fetch else self._files.chunk(request, now)
            )
        if isinstance(request, wire.Hello) and not request.run:
            return self._welcome()
        if request.run != self._run.id:
            name = "a worker" if isinstance(request, wire.Audit | wire.AskRoots) else request.worker
            self.refuse(wire.one_line(f"{name}: its spool is of run {request.run}"))
            return wire.WrongRun(self._run.id)
        if isinstance(request, wire.Audit):
            return self._audit(request.receipts)
        if isinstance(request, wire.AskRoots):
            return self.on_ask_roots(peer, request) if self.on_ask_roots else None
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
        """Count and log a worker that may not deliver here."""
        self._report.refusals += 1
        warn_once(log, f"refused {whom}")

    def count_refused_connection(self) -> None:
        self._report.refused_connections += 1

    def pause(self, reason: str) -> None:
        """Say why nothing can be stored. The reason stands until something is, or `resume`."""
        self._pause.update(wire.one_line(reason))

    def resume(self) -> None:
        """End a `pause`."""
        self._pause.update("")

    def settle(self, check: Check, now: float) -> list[tuple[Peer, wire.Ack]]:
        """Store the waiting batches. When the disk fails they are dropped, to be sent again."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not (waiting or self._receipts) or 0 <= now - self._failed_at < _RETRY_SECONDS:
            return []
        stored: list[_Stored] = []
        try:
            with self.shard_log.transaction(_LOCK_SECONDS):
                for receipt in self._receipts:
                    self._record_missing(receipt.stream, receipt.sequence)
                acks = [(peer, self._settle(each, check, stored)) for peer, each in waiting]
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.EMFILE):  # soon over: keep the batches
                self._waiting = waiting
                self._waiting_bytes = sum(len(delivery.batch) for _, delivery in waiting)
                self._note_wait(error, now)
            else:
                self.pause(f"cannot write to {self._run.shards}: {error.strerror or error}")
                self._failed_at = now
            return []
        self._receipts.clear()
        if stored or self._waiting_since is not None:
            self.resume()
        self._waiting_since = None
        self._count(stored, now)
        return [(peer, ack) for peer, ack in acks if ack]

    def report(self, now: float, catch_up: bool = True) -> CollectorReport:
        """`catch_up` takes in the games of other writers, unless one is writing just now."""
        if catch_up:
            with suppress(OSError), self.shard_log.transaction(0):
                self._take_totals()
        newest = self._files.newest
        return msgspec.structs.replace(
            self._report,
            time=now,
            paused=self._pause.reason,
            generation=newest.generation if newest else None,
            workers=sorted(self._contacts.values(), key=lambda contact: contact.name),
        )

    def _take_totals(self) -> None:
        ledger, report = self.shard_log.ledger, self._report
        report.games, report.positions = ledger.games, ledger.positions
        report.rejected_batches = ledger.rejected_batches
        report.missing_batches = ledger.missing_batches

    def _audit(self, receipts: list[wire.GameBatchId]) -> wire.Missing | None:
        spans = []
        for receipt in receipts:
            self._note_receipt(receipt)
            gaps = self.shard_log.ledger.gaps.get(receipt.stream, ())
            spans += [(wire.GameBatchId(receipt.stream, first), last) for first, last in gaps]
        return wire.Missing(spans[-wire.MAX_STREAMS :]) if spans else None

    def _welcome(self) -> wire.Welcome:
        generation, model = self._files.newest or (0, None)
        trouble = self._pause.reason, self._report.missing_batches
        return wire.Welcome(self._run.id, self._files.assignment, model, generation, *trouble)

    def _contact(self, worker: str, now: float) -> WorkerContact:
        name = wire.one_line(worker)
        contact = self._contacts[name] = self._contacts.pop(name, WorkerContact(name))
        contact.last_contact = now
        quietest = next(iter(self._contacts.values()))
        if len(self._contacts) > _MAX_CONTACTS or now - quietest.last_contact > _CONTACT_SECONDS:
            del self._contacts[quietest.name]
        return contact

    def _note_receipt(self, receipt: wire.GameBatchId | None) -> None:
        unknown = receipt and receipt.sequence > self.shard_log.ledger.mark(receipt.stream)
        if receipt and unknown and len(self._receipts) < _ROUND_BATCHES:
            self._receipts.add(receipt)

    def _settle(
        self, delivery: wire.Deliver, check: Check, stored: list[_Stored]
    ) -> wire.Ack | None:
        ledger, stream, sequence = self.shard_log.ledger, delivery.id.stream, delivery.id.sequence
        if delivery.oldest == sequence:
            self._record_missing(stream, sequence - 1)
        if sequence > ledger.mark(stream) + 1:
            return None  # an earlier one was lost on the way, and will be sent again
        is_settled = ledger.is_settled(stream, sequence)
        is_stored = is_settled and not self.shard_log.was_rejected(stream, sequence)
        games, trainable, rejection = _examine(delivery.batch, None if is_stored else check)
        if not (rejection or is_stored):
            self.shard_log.add(Kind.DELIVERED, delivery.batch, stream, sequence)
            stored.append((delivery, trainable))
        elif is_settled:
            self._report.duplicate_batches += 1
        else:
            self._reject(delivery, rejection)
        return wire.Ack(delivery.id, games, rejection)

    def _record_missing(self, stream: bytes, last: int) -> None:
        """Record as missing the batches up to `last`. Their sender no longer has them."""
        first = self.shard_log.ledger.mark(stream) + 1
        if first <= last:
            self.shard_log.add(Kind.MISSING, source=stream, sequence=last)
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
            self._run.set_aside.mkdir(exist_ok=True)
            write_atomic(self._run.set_aside / f"rejected-{delivery.id}.kmb", delivery.batch)
            self._rejected_bytes += size
        self.shard_log.add(Kind.REJECTED, source=delivery.id.stream, sequence=delivery.id.sequence)

    def _note_wait(self, error: OSError, now: float) -> None:
        if self._waiting_since is None:
            self._waiting_since = now
        elif now - self._waiting_since >= _LOCKED_OUT_SECONDS:
            self.pause(
                f"another process keeps holding {self._run.write_lock}: "
                "resume or end the `import`, `generate` or `verify` that is suspended"
                if isinstance(error, BlockingIOError)
                else "the collector has too many open files: raise `ulimit -Hn`"
            )

    def _count(self, stored: list[_Stored], now: float) -> None:
        for delivery, trainable in stored:
            contact, header = self._contact(delivery.worker, now), read_header(delivery.batch)
            contact.games += header.games
            contact.positions += header.positions
            self._report.new_positions += header.positions
            self._report.new_trainable += trainable


def _examine(batch: bytes, check: Check | None) -> tuple[int, int, str]:
    """A game batch's games, its positions that can be trained on, and why it is rejected, if it is.

    Without `check`, only the checksum and the header are looked at.
    """
    count = 0
    try:
        count = read_header(batch).games
        if check is None:
            return count, 0, ""
        for game in (games := decode_game_batch(batch)):
            check(game)
    except ValueError as error:
        return count, 0, wire.one_line(str(error)) or "the batch is not valid"
    return count, sum(game.trainable_positions for game in games), ""
