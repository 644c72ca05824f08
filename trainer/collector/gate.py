"""Which connections the collector keeps. One thread of its own looks at each as it is accepted.

It hangs up on a connection that would take one of the last descriptors, and on a private port on
one from another user. When a key is taken off the list it hangs up on everyone, since ZeroMQ does
not say which connection has which key. Workers whose keys are listed come back at once.

Hanging up alone would be too late, since the first messages may have been read by then. So on a
private port ZeroMQ holds every handshake until the gate answers its ZAP request. A request does not
say which connection it is for, but it always comes after that connection's ACCEPTED event. The gate
therefore answers only when all whom it has hung up on by then have gone. If the request was one of
theirs, the answer reaches no one.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import zmq
from zmq.utils.monitor import recv_monitor_message

from kifumill_core.system.logs import warn_once
from kifumill_core.transport import peers
from trainer.collector.descriptors import is_surplus
from trainer.collector.key_list import KeyList
from trainer.collector.protocol import CollectorProtocol

log = logging.getLogger(__name__)

ZAP_DOMAIN = "kifumill"
_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_KEY_SECONDS = 2.0
_EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED


@contextmanager
def gated(
    router: zmq.Socket,
    protocol: CollectorProtocol,
    descriptors: int,
    is_private: bool,
    keys: KeyList | None,
) -> Iterator[None]:
    """Enter before the socket is bound. It is closed on exit. Its context has one I/O thread."""
    with ExitStack() as stack:
        requests = stack.enter_context(router.context.socket(zmq.REP))
        requests.linger = 0
        stack.enter_context(router)
        if is_private:
            requests.bind(_ZAP_ADDRESS)
            require_zap(router)
        monitor = router.get_monitor_socket(_EVENTS, f"inproc://{secrets.token_hex(8)}")
        stack.callback(monitor.close, 0)
        gate = _Gate(monitor, requests, protocol, descriptors, is_private)
        thread = threading.Thread(target=gate.keep, args=[keys], name="gate", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(router.disable_monitor)
        yield


def require_zap(router: zmq.Socket) -> None:
    """Have every handshake wait for the context's ZAP handler."""
    router.zap_domain = ZAP_DOMAIN.encode()
    router.zap_enforce_domain = True  # or a dead handler would admit everyone


@dataclass
class _Gate:
    monitor: zmq.Socket
    """Reports each connection that the router accepts or loses."""
    requests: zmq.Socket
    """Receives ZeroMQ's ZAP requests."""
    protocol: CollectorProtocol
    descriptors: int
    """The process's limit on open files."""
    is_private: bool
    staying: set[int] = field(default_factory=set)
    """The descriptors of the connections that were let in."""
    leaving: set[int] = field(default_factory=set)
    """Descriptors that we have hung up on, and that ZeroMQ has not yet closed."""
    is_stopped: bool = False

    def keep(self, keys: KeyList | None) -> None:
        """Until the monitor is disabled."""
        next_look = 0.0
        while not self.is_stopped:
            ready, _, _ = zmq.select([self.monitor, self.requests], [], [], _KEY_SECONDS)
            if self.requests in ready:
                self._answer_request()
            elif ready:
                self._take_event()
            if keys and time.monotonic() >= next_look:
                next_look = time.monotonic() + _KEY_SECONDS
                if keys.has_revoked():
                    self._hang_up_on_all()

    def _hang_up_on_all(self) -> None:
        self._catch_up()
        for descriptor in list(self.staying):
            self._hang_up(descriptor)

    def _catch_up(self) -> None:
        while not self.is_stopped and self.monitor.poll(0):
            self._take_event()

    def _answer_request(self) -> None:
        version, request_id, *_ = self.requests.recv_multipart()
        self._catch_up()
        suspects = set(self.leaving)  # those who come later cannot have sent this request
        while not self.is_stopped and suspects:
            self._take_event()
            suspects &= self.leaving
        if not self.is_stopped:
            self.requests.send_multipart([version, request_id, b"200", b"OK", b"", b""])

    def _take_event(self) -> None:
        message = recv_monitor_message(self.monitor)
        event, descriptor = message["event"], int(message["value"])
        if event == zmq.EVENT_MONITOR_STOPPED:
            self.is_stopped = True
        elif event == zmq.EVENT_DISCONNECTED:
            self.staying.discard(descriptor)
            self.leaving.discard(descriptor)
        elif self._may_stay(descriptor):
            self.staying.add(descriptor)
        else:
            self._hang_up(descriptor)

    def _hang_up(self, descriptor: int) -> None:
        """ZeroMQ closes the descriptor when it finds the connection ended."""
        self.leaving.add(descriptor)
        with suppress(OSError), peers.borrowed_socket(descriptor) as connection:
            connection.shutdown(socket.SHUT_RDWR)

    def _may_stay(self, descriptor: int) -> bool:
        if is_surplus(descriptor, self.descriptors):
            self.protocol.count_refused_connection()
            limit = self.descriptors
            warn_once(log, f"turning workers away at {limit} open files: raise `ulimit -Hn`")
            return False
        if not self.is_private or (user := peers.peer_user(descriptor)) == peers.own_user():
            return True
        if user is not None:
            self.protocol.refuse(
                f"another user of this machine ({peers.user_name(user)}): "
                "to let others in, give both sides --keys"
            )
        return False
