"""The collector's process: one ROUTER socket, served by one thread.

Helper threads keep slow work away from it: they load the rules' kernels, hash new models, read the
chunks of downloads, hand out start positions, and keep the gate for new connections. With keys,
another answers ZeroMQ's question of whom to admit.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zmq

from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records.game import unsearched_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import write_collector_report
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import warn_once
from kifumill_core.system.threads import repeating
from kifumill_core.transport import keys, wire
from kifumill_core.transport.address import Address, is_private, post_notice, read_notice
from kifumill_core.transport.sockets import discard_rest, new_socket, try_receive
from trainer.collector.descriptors import AMPLE_DESCRIPTORS, raise_descriptor_limit
from trainer.collector.downloads import OfferedFiles
from trainer.collector.gate import ZAP_DOMAIN, gated, require_zap
from trainer.collector.key_list import KeyList
from trainer.collector.lock import RunLock
from trainer.collector.protocol import Check, CollectorProtocol
from trainer.collector.responder import Responder
from trainer.collector.roots import RootHandout, assign

if TYPE_CHECKING:
    from kifumill_core.formats.books.openings import OpeningBook

log = logging.getLogger(__name__)

_POLL_MS = 50
_ROUND_MESSAGES = 512
_ROUND_ASKS = 32
"""Requests for start positions that share one write of the leases."""
_REPORT_SECONDS = 1.0
_MODEL_SECONDS = 0.25


def run_collector(
    run: RunFolder,
    config: Config,
    bind: str,
    stop: threading.Event,
    book: "OpeningBook | None" = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Serve workers until `stop` is set. `on_ready` gets the address that was bound."""
    address = keys.check_bind(bind, config.delivery)
    with ExitStack() as stack:
        lock = stack.enter_context(closing(RunLock(run)))
        with suppress(OSError):  # in a copy of a live run, it leads to the original's trainer
            run.notice.unlink(missing_ok=True)
        descriptors = raise_descriptor_limit()
        files = OfferedFiles(run, assignment := assign(config, book))
        protocol = CollectorProtocol(run, config.storage, files)
        loader = ThreadPoolExecutor(1, "rules")
        # A crowd of workers can take every descriptor for a moment, and an import would then fail.
        # So with few descriptors, the rules are loaded before the first worker can connect.
        rules = loader.submit(_load_rules) if descriptors < AMPLE_DESCRIPTORS else None
        while rules and not rules.done() and not stop.wait(_POLL_MS / 1000):
            pass
        router = stack.enter_context(_listen(address, config.delivery, protocol, descriptors))
        stack.enter_context(_watch_models(files))
        chunks = stack.enter_context(_chunk_responder(router, files))
        protocol.on_fetch = chunks.ask
        responders: list[Responder[Any]] = [chunks]
        if book is not None and assignment.book:
            handout = RootHandout(run, book, once=config.selfplay.opening_order == "once")
            stack.callback(handout.close)
            roots = stack.enter_context(Responder(router.context, handout.answer, _ROUND_ASKS))
            protocol.on_ask_roots = roots.ask
            responders.append(roots)
        bound = Address.parse(router.getsockopt_string(zmq.LAST_ENDPOINT))
        hindrance = ""
        stack.callback(lambda: _publish(run, protocol, bound, not hindrance, serving=False))
        _publish(run, protocol, bound, True, serving=True)
        log.info("collecting games at %s", bound)
        if on_ready:
            on_ready(str(bound))
        # Workers get their models while the rules load, and their game batches wait.
        rules = rules or loader.submit(_load_rules)
        reported = time.monotonic()
        while not stop.is_set():
            zmq.select([router, *(each.socket for each in responders)], [], [], _POLL_MS / 1000)
            hindrance = _mind_folder(lock, protocol, hindrance)
            check = rules.result() if rules.done() and not hindrance else None
            _serve_round(router, protocol, check)
            for responder in responders:
                responder.forward(router)
            if time.monotonic() - reported >= _REPORT_SECONDS:
                hindrance = _mind_folder(lock, protocol, hindrance)
                _publish(run, protocol, bound, not hindrance, serving=True)
                reported = time.monotonic()


def _chunk_responder(router: zmq.Socket, files: OfferedFiles) -> Responder[wire.Fetch]:
    def read(fetches: Sequence[wire.Fetch]) -> list[wire.Chunk]:
        return [files.chunk(fetch, time.time()) for fetch in fetches]

    return Responder(router.context, read)


def _mind_folder(lock: RunLock, protocol: CollectorProtocol, earlier: str) -> str:
    try:
        hindrance = lock.hindrance(protocol.shard_log.is_intact, time.monotonic())
    except OSError:  # the next write meets the same error, and reports it
        return earlier
    if hindrance:
        protocol.pause(hindrance)
    elif earlier:
        protocol.shard_log.forget()
        protocol.resume()
    return hindrance


def _serve_round(router: zmq.Socket, protocol: CollectorProtocol, check: Check | None) -> None:
    """ZeroMQ takes messages from its peers in turn, so no worker can crowd out another."""
    for _ in range(_ROUND_MESSAGES):
        must_settle = check and protocol.is_full and not protocol.is_held_up
        if must_settle or (peer := try_receive(router)) is None:
            break
        frame = router.recv()
        if discard_rest(router):
            frame = b""  # a message of several frames is malformed
        if reply := protocol.receive(peer, frame, time.time()):
            router.send_multipart([peer, wire.encode(reply)])
    if check:
        for peer, ack in protocol.settle(check, time.time()):
            router.send_multipart([peer, wire.encode(ack)])


def _publish(
    run: RunFolder, protocol: CollectorProtocol, bound: Address, may_store: bool, *, serving: bool
) -> None:
    protocol.shard_log.is_live = serving
    report = protocol.report(time.time(), catch_up=may_store)
    report.address, report.host, report.serving = str(bound), socket.gethostname(), serving
    with suppress(OSError):  # a full disk, which `protocol` reports; we try again in a moment
        write_collector_report(run, report)
    with suppress(OSError):
        notice = read_notice(run)
        if not serving:
            run.notice.unlink(missing_ok=True)
        elif not notice or (notice.bound, notice.host) != (report.address, report.host):
            post_notice(run, bound)


@contextmanager
def _listen(
    address: Address, settings: DeliverySettings, protocol: CollectorProtocol, descriptors: int
) -> Iterator[zmq.Socket]:
    with zmq.Context() as context, ExitStack() as stack:
        router = new_socket(context, zmq.ROUTER, address)
        router.backlog = 1024  # a whole cluster reconnects at once
        listed = KeyList(Path(settings.keys), protocol.refuse) if settings.keys else None
        if listed:
            from zmq.auth.thread import ThreadAuthenticator  # slow: it brings asyncio

            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(ZAP_DOMAIN, listed)
            authenticator.start()
            stack.callback(authenticator.stop)
            router.curve_secretkey = keys.own_keys(Path(settings.keys), "trainer").secret
            router.curve_server = True
            require_zap(router)
        stack.enter_context(gated(router, protocol, descriptors, is_private(settings), listed))
        _bind(router, address)
        yield router


def _bind(router: zmq.Socket, address: Address) -> None:
    host = address.host
    if not address.is_ipv6:
        with suppress(OSError, UnicodeError):  # ZeroMQ resolves interface names, not host names
            host = socket.gethostbyname(host)
    try:
        router.bind(str(Address(host, address.port)))
    except zmq.ZMQError as error:
        raise KifumillError(
            f"cannot listen at {address} ({zmq.strerror(error.errno or 0)}): choose another --bind"
        ) from None


@contextmanager
def _watch_models(files: OfferedFiles) -> Iterator[None]:
    def look() -> None:
        try:
            files.refresh(time.time())
        except FileNotFoundError:  # retention may delete a model while we look
            pass
        except OSError as error:
            warn_once(log, f"workers do not get the newest model until it can be read: {error}")

    with closing(files), repeating("models", _MODEL_SECONDS, look):
        yield


def _load_rules() -> Check:
    """The check of a game's moves. It may have to be compiled, which takes a while."""
    from kifumill_core.records.legality import check_game

    check_game(unsearched_game("0" * 32, START_SFEN, [move_from_usi("7g7f")]))
    return check_game
