"""Which roots of a book a run has used, under `selfplay.opening_order = "once"`.

A root is used when a game that bears its mark is in the shards, so no kill can make this disagree
with the games. RUN/openings/BOOK.used.json only spares a restart the reading of all of them.
RUN/openings/BOOK.leases.json lists the roots that the trainer has handed to each worker's spool.
"""

import fcntl
import logging
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import msgspec

from kifumill_core.records.root_marks import root_number
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.reader import Cursor, Seal, cursor_before, read_game_batches
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import wait_for_lock
from kifumill_core.system.spans import Span, Spans, total
from kifumill_core.system.versioned_json import read_stored, write_stored

ROOTS_FORMAT = 1

log = logging.getLogger(__name__)


class _Used(msgspec.Struct):
    format: int
    spans: list[Span]
    cursor: Cursor
    """Every game before this is counted in `spans`."""
    seal: Seal | None = None


class Lease(msgspec.Struct):
    """The roots that one spool has been given. Some may have been used since."""

    spans: list[Span] = []
    session: str = ""
    serial: int = 0
    """With `session`, the spool's latest request."""
    latest: list[Span] = []
    """What that request was given, so that it gets the same if it comes again."""


class _Leases(msgspec.Struct):
    format: int
    spools: dict[str, Lease] = {}


class RootLedger:
    """Hands out the roots in `share` that are neither used nor leased, in order.

    It holds a lock on that share until `close`. One thread may `take` and `skip` while another
    calls `try_to_save`.
    """

    def __init__(self, run: RunFolder, book: str, share: Span) -> None:
        self._run, self._book, self._share = run, book, share
        self._stem = run.path / "openings" / book
        self._stem.parent.mkdir(exist_ok=True)
        self._lock = threading.Lock()
        self._used, self._taken = Spans(), Spans()
        self._cursor = cursor_before(run, 0)
        self._seal: Seal | None = None
        self.leases: dict[str, Lease] = {}
        """By the spool's id."""
        with ExitStack() as stack:
            self._claim(stack)
            self._load()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @property
    def free(self) -> int:
        """How many roots `take` can still give."""
        with self._lock:
            return total(self._taken.gaps(self._share))

    @property
    def unused(self) -> int:
        """How many roots of the share have no stored game, as of the last `catch_up`."""
        with self._lock:
            return total(self._used.gaps(self._share))

    def leased(self, but: str = "") -> int:
        """How many unused roots of the share are with spools, other than the spool `but`."""
        held = Spans(
            span for spool, each in self.leases.items() if spool != but for span in each.spans
        )
        with self._lock:
            return sum(total(self._used.gaps(span)) for span in held.within(self._share))

    def take(self, count: int) -> list[Span]:
        """Up to `count` free roots. Unless they are leased or played, a restart frees them."""
        spans: list[Span] = []
        with self._lock:
            while count and (gap := next(self._taken.gaps(self._share), None)):
                spans.append(span := (gap[0], min(gap[1], gap[0] + count)))
                self._taken.add(span)
                count -= total([span])
        return spans

    def skip(self, number: int) -> None:
        """Count as used a root that cannot be played."""
        self._note_used([(number, number + 1)])

    def take_back(self, spool: str, keep: Iterable[Span]) -> None:
        """Free a spool's unused roots, but for those in `keep`. All its games must be stored."""
        self.catch_up()
        lease, kept = self.leases.setdefault(spool, Lease()), Spans(keep)
        with self._lock:
            unused = [gap for span in lease.spans for gap in self._used.gaps(span)]
            lease.spans = [part for span in unused for part in kept.within(span)]
            for freed in [gap for span in unused for gap in kept.gaps(span)]:
                self._taken.remove(freed)

    def catch_up(self) -> None:
        """Take in the games that have been stored since the last call."""
        for batch in read_game_batches(self._run, self._cursor):
            numbers = (root_number(game, self._book) for game in batch.games)
            self._note_used([(each, each + 1) for each in numbers if each is not None])
            self._cursor, self._seal = batch.cursor, batch.seal

    def try_to_save(self) -> None:
        """Catch up and save. A failure costs only time, when the next start reads the games."""
        with suppress(OSError):
            self.catch_up()
            self._save()

    def _save(self) -> None:
        """Write what is used, together with what the run's other processes have written."""
        with wait_for_lock(self._stem.with_suffix(".used.lock")):
            if theirs := self._read_used():
                self._note_used(theirs.spans)
            with self._lock:
                ours = _Used(ROOTS_FORMAT, list(self._used), self._cursor, self._seal)
            if ours != theirs:
                write_stored(self._stem.with_suffix(".used.json"), ours)

    def save_leases(self) -> None:
        """Make `leases` durable, which must be done before a worker hears of them."""
        with self._lock:
            for lease in self.leases.values():
                lease.spans = [span for span in lease.spans if any(self._used.gaps(span))]
        self.leases = {
            spool: each for spool, each in self.leases.items() if each.spans or each.latest
        }
        write_stored(self._stem.with_suffix(".leases.json"), _Leases(ROOTS_FORMAT, self.leases))

    def _claim(self, stack: ExitStack) -> None:
        """The lock covers a byte for each root, so only shares that overlap are in conflict."""
        file = stack.enter_context(self._stem.with_suffix(".lock").open("ab"))
        if not (count := total([self._share])):
            return
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, count, self._share[0])
        except (BlockingIOError, PermissionError):
            raise KifumillError(
                f"a trainer or another `generate` is using these start positions in "
                f"{self._run.path}: stop it, or give each `generate` a --part I/N with the same N"
            ) from None

    def _load(self) -> None:
        if saved := self._read_used():
            self._note_used(saved.spans)
            self._cursor, warning = resume(self._run, saved.cursor, saved.seal)
            self._seal = saved.seal if self._cursor == saved.cursor else None
            if warning:
                log.warning("start positions may be used twice or not at all: %s", warning)
        remedy = "restore it, or delete it to free the start positions that workers hold"
        leases = read_stored(self._stem.with_suffix(".leases.json"), _Leases, ROOTS_FORMAT, remedy)
        self.leases = leases.spools if leases else {}
        for lease in self.leases.values():
            for span in lease.spans:
                self._taken.add(span)
        self.catch_up()
        self._save()

    def _read_used(self) -> _Used | None:
        remedy = "restore it, or delete it to use every start position again"
        return read_stored(self._stem.with_suffix(".used.json"), _Used, ROOTS_FORMAT, remedy)

    def _note_used(self, spans: Iterable[Span]) -> None:
        with self._lock:
            for span in spans:
                self._used.add(span)
                self._taken.add(span)
