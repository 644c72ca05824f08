"""A worker's stock of start positions, which it asks its trainer for as it needs them.

No socket, no clock. The uplink's thread calls `due` and `receive`, a search thread `take`, and the
worker's own thread the rest.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable

from generator.delivery.transfers import RetryTimer
from generator.selfplay.roots import Root
from kifumill_core.records.game import Game, Opening
from kifumill_core.records.root_marks import RootMark, root_number
from kifumill_core.system.spans import Span, Spans
from kifumill_core.transport import wire

_MOST_STOCK = 1 << 16
_REUSED_ROOTS = 1 << 14


class RootFeed:
    """Keeps between one and two times `slots` roots of `book` in stock, or more if they go fast.

    With `once`, each root is given once, and the trainer holds it against the spool until its game
    is stored. Otherwise recent roots are used again while the trainer does not answer.
    """

    def __init__(
        self, run: str, spool: str, book: str, once: bool, slots: int, timer: RetryTimer
    ) -> None:
        self._names = run, book, spool, secrets.token_hex(8)
        self._book, self._once, self._timer = book, once, timer
        self._slots = self._low_water = slots
        self._stock: deque[Root] = deque()
        self._recent: deque[Opening] = deque(maxlen=_REUSED_ROOTS)
        self._lock = threading.Lock()
        self._serial = 0
        self._request: wire.AskRoots | None = None
        self._is_sent = self._is_last = self._is_short = self._is_closing = False
        self._keep: list[Span] | None = None
        self.on_need: Callable[[], None] = lambda: None
        self.elsewhere = 0
        """Once the book has no more: the unused roots that other spools hold."""
        self.has_refused = False
        """Whether a slot has been left empty for want of a root. Whoever fills it clears this."""

    @property
    def is_ready(self) -> bool:
        """Whether there are roots for every slot, or all that there will be."""
        return len(self._stock) >= self._slots or self._is_last or bool(self._recent)

    @property
    def has_roots(self) -> bool:
        return bool(self._stock or self._recent)

    @property
    def is_exhausted(self) -> bool:
        with self._lock:
            return self._is_last and not self._stock

    @property
    def is_settled(self) -> bool:
        """Whether the trainer has heard all that we have to tell it."""
        with self._lock:
            return self._request is None and self._keep is None

    def keep_only(self, unfinished: Iterable[Game], *, closing: bool = False) -> None:
        """Give back every root that this spool has been given, but for those of `unfinished`.

        Call it before play begins, and with `closing` after it has ended.
        """
        numbers = (root_number(game, self._book) for game in unfinished)
        keep = list(Spans((each, each + 1) for each in numbers if each is not None))
        with self._lock:
            self._keep, self._is_closing = keep if self._once else None, closing
            self._request = None
        self.on_need()

    def take(self, chance: float) -> Root | None:
        """As `RootSupply.take`."""
        with self._lock:
            root = self._stock.popleft() if self._stock else self._without_stock(chance)
            is_needed = self._request is None and self._wanted() > 0
        if is_needed:
            self.on_need()
        return root

    def due(self, now: float, is_delivered: Callable[[], bool]) -> wire.AskRoots | None:
        """The request to send now. `is_delivered` says whether the spool's games are all stored.

        Roots are given back only then, or the trainer would take those games' roots for unused.
        """
        with self._lock:
            if self._request is None:
                if not (self._wanted() if self._keep is None else is_delivered()):
                    return None
                self._serial += 1
                self._request = wire.AskRoots(
                    *self._names, self._serial, self._wanted(), self._keep
                )
                self._keep, self._is_sent = None, False
            if self._is_sent and not self._timer.runs_out(now):
                return None
            (self._timer.start if self._is_sent else self._timer.progress)(now)
            self._is_sent = True
            return self._request

    def restart(self) -> None:
        """Ask again at once, after a new connection."""
        self._is_sent = False

    def receive(self, reply: wire.Roots) -> None:
        """Take in an answer. One that comes twice, or late, is ignored."""
        with self._lock:
            request = self._request
            if not request or (reply.session, reply.serial) != (request.session, request.serial):
                return
            for number, opening in reply.roots:
                self._stock.append(
                    Root(opening, RootMark(self._book, number) if self._once else None)
                )
                if not self._once:
                    self._recent.append(opening)
            self._request, self._is_short = None, False
            self._is_last, self.elsewhere = reply.is_last, reply.elsewhere

    def _wanted(self) -> int:
        if self._is_last or self._is_closing or len(self._stock) >= self._low_water:
            return 0
        return min(wire.MAX_ROOTS, 2 * self._low_water - len(self._stock))

    def _without_stock(self, chance: float) -> Root | None:
        if not (self._is_short or self._is_last):
            self._is_short = True
            self._low_water = max(self._low_water, min(2 * self._low_water, _MOST_STOCK))
        if self._recent:
            return Root(self._recent[int(chance * len(self._recent))])
        self.has_refused = True
        return None
