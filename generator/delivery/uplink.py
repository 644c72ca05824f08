"""A worker's link to its trainer: games go up, and acks, settings and models come down.

One thread owns the sockets and never blocks on them. The public methods are for other threads.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import msgspec
import zmq

from generator.delivery.connection import Connection, OtherUserError
from generator.delivery.download_link import DownloadLink
from generator.delivery.downloads import Downloads
from generator.delivery.local_sources import LocalSources
from generator.delivery.root_feed import RootFeed
from generator.delivery.spool import Spool
from generator.delivery.target import Target
from generator.delivery.transfers import WINDOW_GAME_BATCHES, RetryTimer, SendWindow
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import wire
from kifumill_core.transport.waker import Waker

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_HELLO_SECONDS = 0.5
_AWAY_SECONDS = 5.0
_AUDIT_SECONDS = 10.0


class Uplink:
    """Delivers `spool` to `target`, an address or a run folder, while it is entered."""

    def __init__(self, target: str, spool: Spool, settings: DeliverySettings, name: str) -> None:
        self._target = Target(target, settings)
        self._spool = spool
        self._settings = settings
        self._name = wire.one_line(name)
        self._report = WorkerReport()
        self._window = SendWindow(RetryTimer(settings.resend_seconds))
        self._waker = Waker()
        self._reader = ThreadPoolExecutor(1, "local-sources")
        self._sources = LocalSources(self._target.folder, settings, self._reader, self._waker.wake)
        self.downloads = Downloads(RetryTimer(settings.resend_seconds), self._sources)
        """Other threads take the trainer's assignment and models from this."""
        self._root_feed: RootFeed | None = None
        self._games: Connection | None = None
        self._download_link = DownloadLink(self.downloads, settings, _AWAY_SECONDS)
        self._welcome: wire.Welcome | None = None  # the last, on whichever connection
        self._greeted = False  # on this connection
        self._heard = self._renewed = time.monotonic()
        self._next_hello = self._next_audit = self._next_send = 0.0
        self._doubted_since: float | None = None
        self._away = False
        self._complaint = ""
        self._rejected = 0
        self._counting = threading.Lock()  # a rejected batch leaves and is counted in one step
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1, "uplink")

    def __enter__(self) -> Self:
        self._spool.outbox.on_publish = self._waker.wake
        self._running = self._thread.submit(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._waker.wake()
        self._thread.shutdown()
        self._sources.finish(None)
        self._reader.shutdown(wait=False)
        self._waker.close()

    def feed_roots(self, feed: RootFeed | None) -> None:
        """Keep this feed in stock from now on, in place of any other."""
        self._root_feed = feed
        if feed:
            feed.on_need = self._waker.wake
        self._waker.wake()

    def set_report(self, report: WorkerReport) -> None:
        """What the trainer's status shows of this worker. Its texts are cut to fit a message."""
        fields = msgspec.structs.asdict(report).items()
        texts = {key: wire.one_line(value) for key, value in fields if isinstance(value, str)}
        self._report = msgspec.structs.replace(report, **texts)

    def check(self) -> None:
        """Raise what has ended the uplink: a refusal is a KifumillError."""
        if self._running.done():
            self._running.result()

    @property
    def is_connected(self) -> bool:
        """Whether the trainer answers."""
        return self._greeted and not self._away and not self._running.done()

    def rejected_games(self) -> int:
        """The games rejected since this uplink started, which may include an earlier worker's."""
        with self._counting:
            return self._rejected

    def drain(self, timeout: float) -> bool:
        """Wait until the spool is empty. False if it is not in time, or never will be.

        Start positions that are being given back get the rest of the time.
        """
        deadline = time.monotonic() + timeout
        self._spool.flush()
        while not (self._running.done() or time.monotonic() >= deadline):
            if self._spool.empty and (not self._root_feed or self._root_feed.is_settled):
                break
            time.sleep(_POLL_SECONDS / 2)
        return self._spool.empty

    def _run(self) -> None:
        with zmq.Context() as context:
            try:
                while not self._stop.is_set():
                    self._step(context)
            finally:
                self._disconnect()

    def _step(self, context: zmq.Context) -> None:
        now = time.monotonic()
        try:
            if now >= self._next_hello:
                self._next_hello = now + _HELLO_SECONDS
                self._keep_connected(context, now)
                self._say_hello()
            if self._games:
                self._exchange_games(self._games, now)
                self._download_link.exchange(context, self._games if self._greeted else None, now)
        except OSError as error:  # a shared file system may well come back
            self._complain(f"cannot use the spool {self._spool.folder}: {error}")
            self._stop.wait(_HELLO_SECONDS)
        except OtherUserError as error:
            self._leave_other_user(error)
        self._wait()

    def _leave_other_user(self, error: OtherUserError) -> None:
        """Raise `error`, unless our run's trainer has died and another user now has its port."""
        if self._games and self._target.is_served_at(self._games.address):
            raise error
        self._disconnect()
        self._complain(f"waiting for a trainer in {self._target}: another user has its last port")

    def _wait(self) -> None:
        connections = [each for each in (self._games, self._download_link.connection) if each]
        sockets = [part for each in connections for part in (each.socket, each.monitor)]
        seconds = min(self._next_hello - time.monotonic(), self._settings.resend_seconds)
        self._waker.wait(sockets, seconds)

    def _keep_connected(self, context: zmq.Context, now: float) -> None:
        if self._greeted and now - self._heard < min(2 * _HELLO_SECONDS, self._silence):
            return
        if not self._away and now - self._heard > _AWAY_SECONDS:
            self._away = True
            log.warning("no answer from a trainer at %s: games wait in the spool", self._target)
        address = self._target.address()
        silent = now - max(self._heard, self._renewed) > self._silence
        if self._games and (silent or address != self._games.address):
            self._disconnect()
        if address and not self._games:
            self._games, self._renewed = Connection(context, address, self._settings), now

    @property
    def _silence(self) -> float:
        return self._settings.silence_seconds + _HELLO_SECONDS

    def _disconnect(self) -> None:
        if self._games:
            self._games.close()
        self._download_link.close()
        self._games = None
        self._greeted = False

    def _say_hello(self) -> None:
        if self._games:
            receipt = self._spool.outbox.receipts.last if self._greeted else None
            self._games.send(wire.Hello(self._spool.run_id, self._name, receipt, self._report))

    def _exchange_games(self, games: Connection, now: float) -> None:
        if games.has_reconnected():
            self._greeted = False  # it may be another trainer altogether
            self._say_hello()
        if self._welcome is None:
            games.check_trainer_key()
        for reply in games.replies():
            self._handle(games, reply, now)
        if not self._greeted:
            return
        if now >= self._next_audit:
            self._next_audit = now + _AUDIT_SECONDS
            games.send(wire.Audit(self._spool.run_id, self._spool.outbox.all_receipts()))
        feed = self._root_feed
        if feed and (request := feed.due(now, lambda: self._spool.empty)):
            games.send(request)
        if now >= self._next_send:
            self._send_batches(games, now)

    def _send_batches(self, games: Connection, now: float) -> None:
        outbox = self._spool.outbox
        for batch_id, oldest in self._window.due(outbox.first(WINDOW_GAME_BATCHES), now):
            try:
                batch = outbox.read(batch_id)
            except OSError as error:
                self._complain(f"cannot read the spool {self._spool.folder}: {error.strerror}")
                self._spool.take_stock_soon()
                self._window.restart(now)
                self._next_send = now + _HELLO_SECONDS
                return
            games.send(wire.Deliver(self._spool.run_id, self._name, batch_id, oldest, batch))

    def _handle(self, games: Connection, reply: wire.Reply, now: float) -> None:
        match reply:
            case wire.Welcome():
                self._heard = now
                if self._greeted or self._is_our_trainer(games, now):
                    self._greet(reply, now)
            case wire.Ack():
                self._heard = now
                with self._counting:
                    self._settle(reply, now)
            case wire.Chunk():
                self._download_link.receive(reply, now)
            case wire.Roots() if feed := self._root_feed:
                feed.receive(reply)
            case wire.Missing():
                self._spool.bring_back(reply.spans)
            case wire.Malformed():
                self._complain(f"the trainer did not understand us: {wire.one_line(reply.reason)}")
            case wire.WrongRun():
                self._wrong_run(wire.one_line(reply.run))

    def _is_our_trainer(self, games: Connection, now: float) -> bool:
        if self._target.is_served_at(games.address):
            self._doubted_since = None
            return True
        self._doubted_since = self._doubted_since or now
        if now - self._doubted_since > _AWAY_SECONDS:
            self._complain(
                f"{self._target} has no trainer: the one at {games.address} serves another copy "
                "of the run. Start one in this folder, or connect to the original"
            )
        return False

    def _greet(self, welcome: wire.Welcome, now: float) -> None:
        if not self._greeted:
            self._window.restart(now)
            self.downloads.restart(now)
            if feed := self._root_feed:
                feed.restart()
            self._next_audit = self._next_hello = now
        if self._away or not self._greeted:
            log.info("in touch with the trainer at %s", self._target)
        last = self._welcome
        if welcome.paused and not (last and last.paused):
            log.warning("the trainer has paused: %s", wire.one_line(welcome.paused))
        if last and last.paused and not welcome.paused:
            self._window.restart(now)
        if welcome.missing_batches > (last.missing_batches if last else 0):
            self._next_audit = now
            log.error("the run has lost %d batches: see the trainer's log", welcome.missing_batches)
        self._welcome, self._greeted, self._away = welcome, True, False
        self.downloads.welcome(welcome)

    def _settle(self, ack: wire.Ack, now: float) -> None:
        settled = self._spool.outbox.settle(ack.id, rejected=bool(ack.rejection))
        self._window.acknowledged(ack.id, now)
        if settled and ack.rejection:
            self._rejected += ack.games
            kept, reason = self._spool.folder / "rejected", wire.one_line(ack.rejection)
            log.error("the trainer rejected batch %s, now in %s: %s", ack.id, kept, reason)

    def _wrong_run(self, theirs: str) -> None:
        refusal = (
            f"the trainer at {self._target} serves another run ({theirs}) than the spool "
            f"{self._spool.folder}, which keeps its games"
        )
        folder = self._target.folder
        if not folder or RunFolder.open(folder).id != self._spool.run_id:
            raise KifumillError(f"{refusal}: connect to run {self._spool.run_id}")
        self._complain(f"{refusal}: waiting for ours")  # a stranger has our dead trainer's port

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            log.warning("%s", text)
            self._complaint = text
