"""Handing a book's start positions to workers, as they ask for them. No socket. For one thread."""

import logging
import random
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kifumill_core.config import Config
from kifumill_core.records.game import Opening
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.root_ledger import Lease, RootLedger
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.pauses import Pause
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment

if TYPE_CHECKING:  # it brings the kernels, which a collector without a book need not wait for
    from kifumill_core.formats.books.openings import OpeningBook

SENT_WHOLE = 10_000
"""A book of up to this many roots that is drawn from at random goes to each worker whole."""
_SAVE_SECONDS = 10.0

log = logging.getLogger(__name__)


def assign(config: Config, book: "OpeningBook | None") -> Assignment:
    """What workers are told: the settings, with the book's roots or with its id."""
    if book is None:
        return Assignment(config.search, config.selfplay)
    if config.selfplay.opening_order != "random" or len(book) > SENT_WHOLE:
        return Assignment(config.search, config.selfplay, book=book.id)
    openings = tuple(filter(None, map(book.get, range(len(book)))))
    return Assignment(config.search, config.selfplay, openings)


class RootHandout:
    """Answers `AskRoots`. With `once` it leases each root to one spool, and otherwise it draws."""

    def __init__(self, run: RunFolder, book: "OpeningBook", once: bool) -> None:
        self._book = book
        self._ledger = RootLedger(run, book.id, (0, len(book))) if once else None
        self._pause = Pause("handing out start positions")
        self._next_save = time.monotonic() + _SAVE_SECONDS
        self._has_said_end = False
        if self._ledger:
            log.info(
                "%s of %s start positions are free", f"{self._ledger.free:,}", f"{len(book):,}"
            )

    def answer(self, requests: Sequence[wire.AskRoots]) -> list[wire.Roots | None]:
        """One for each request. With None, its worker asks again. Call it when idle too."""
        try:
            if self._ledger and time.monotonic() >= self._next_save:
                self._next_save = time.monotonic() + _SAVE_SECONDS
                self._ledger.try_to_save()
            replies = [
                self._answer(each) if each.book == self._book.id else None for each in requests
            ]
            if self._ledger and any(replies):
                self._ledger.save_leases()
        except (OSError, KifumillError) as error:
            self._pause.update(str(getattr(error, "strerror", None) or error))
            return [None] * len(requests)
        if requests:
            self._pause.update("")
        return replies

    def close(self) -> None:
        self._book.log_skipped()
        if self._ledger:
            self._ledger.try_to_save()
            self._ledger.close()

    def _answer(self, request: wire.AskRoots) -> wire.Roots | None:
        if (ledger := self._ledger) is None:
            drawn = [(0, self._book.draw(random.random())) for _ in range(request.count)]
            return wire.Roots(request.session, request.serial, drawn)
        if (lease := _lease(ledger, request)) is None:
            return None
        roots: list[tuple[int, Opening]] = []
        for number in (number for span in lease.latest for number in range(*span)):
            if opening := self._book.get(number):
                roots.append((number, opening))
            else:
                ledger.skip(number)
        if ledger.free:
            return wire.Roots(request.session, request.serial, roots)
        if not self._has_said_end:
            log.info("every start position of %s has been handed out", self._book.path)
            self._has_said_end = True
        ledger.catch_up()
        return wire.Roots(
            request.session, request.serial, roots, True, ledger.leased(request.spool)
        )


def _lease(ledger: RootLedger, request: wire.AskRoots) -> Lease | None:
    """A repeated request gets the same roots. None for a request older than the spool's latest."""
    lease = ledger.leases.setdefault(request.spool, Lease())
    if lease.session == request.session and request.serial <= lease.serial:
        return lease if request.serial == lease.serial else None
    if request.keep is not None:
        ledger.take_back(request.spool, request.keep)
    lease.session, lease.serial = request.session, request.serial
    lease.latest = ledger.take(request.count)
    lease.spans += lease.latest
    return lease
