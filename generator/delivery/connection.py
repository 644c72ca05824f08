"""A worker's connection to its trainer. For one thread.

Without keys, nothing is sent or believed until the kernel has said that the other end belongs to
our own user. That holds for one TCP connection: the port may be someone else's the next time. So
ZeroMQ does not reconnect by itself here, and each attempt has a new socket with empty queues.
"""

import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import warn_once
from kifumill_core.transport import keys, peers, wire
from kifumill_core.transport.address import Address, is_private
from kifumill_core.transport.sockets import discard_rest, new_socket, try_receive

log = logging.getLogger(__name__)

_ENDS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | _ENDS
)
_RETRY_SECONDS = 0.2
_NEVER_MS = 10 * 86_400_000
"""ZeroMQ's wait before it would try again. With -1, a name that did not resolve gives no event."""
_HANG_UPS = 8
"""A trainer with another key hangs up without a reason. This many in a row are taken as that."""


class OtherUserError(KifumillError):
    """What listens at the trainer's address is not our user's. It has been sent nothing."""


class Connection:
    """`send` never blocks: what cannot go is dropped, to be resent.

    After a break it connects again, as long as `has_reconnected` is called now and then. `socket`
    and `monitor` are then new ones.
    """

    def __init__(self, context: zmq.Context, address: Address, settings: DeliverySettings) -> None:
        self.address = address
        self._context, self._is_private = context, is_private(settings)
        self._keys = Path(settings.keys) if settings.keys else None
        self._curve = self._keys and (
            keys.own_keys(self._keys, "worker"),
            keys.trainer_public_key(self._keys),
        )
        self._hang_ups = 0
        """Handshakes that the other side has cut short, since the last that succeeded."""
        self._unknown_owners = 0
        """Connections in a row for which the kernel could not name the other end's user."""
        self._is_news = False
        self._connect()

    def send(self, message: wire.Message) -> bool:
        """False if the message was dropped."""
        if not self._may_talk():
            return False
        try:
            self.socket.send(wire.encode(message), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def replies(self) -> Iterator[wire.Reply]:
        """Those that have arrived. Raises KifumillError over another protocol version."""
        while self._may_talk() and (frame := try_receive(self.socket)) is not None:
            discard_rest(self.socket)
            try:
                yield wire.decode_reply(frame)
            except wire.VersionError as error:
                raise self._refusal(str(error)) from None
            except wire.WireError as error:
                warn_once(log, f"ignored a reply from {self.address}: {error}")

    def has_reconnected(self) -> bool:
        """Whether a handshake has succeeded since the last call. Raises if one was refused."""
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self.close()
            self._connect()
        self._take_events()
        is_news, self._is_news = self._is_news, False
        if is_news:  # the event comes a moment before the socket will take a message
            self.socket.poll(50, zmq.POLLOUT)
        return is_news

    def check_trainer_key(self) -> None:
        """Raise if every handshake is cut short, which suggests that we have the wrong key.

        Call it only until the trainer first answers. After that, a bad link is more likely.
        """
        if self._keys and self._hang_ups >= _HANG_UPS:
            raise self._refusal(
                f"it hangs up on every handshake, so {self._keys}/trainer.key is not its key, or "
                "it runs without keys: give both sides the same --keys, unless its log says that "
                "it turns workers away"
            )

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self.monitor.close(0)
            self.socket.close()

    def _connect(self) -> None:
        self._is_trusted = False
        self._descriptor = -1
        self._retry_at: float | None = None
        """Set once this attempt has failed or its connection has ended."""
        self.socket = new_socket(self._context, zmq.DEALER, self.address)
        self.socket.immediate = True  # queue nothing for a trainer that is not there
        self.socket.reconnect_ivl = _NEVER_MS
        if self._curve:
            (self.socket.curve_publickey, self.socket.curve_secretkey), server_key = self._curve
            self.socket.curve_serverkey = server_key
        # pyzmq's default name is built from a descriptor number, which a new socket may reuse.
        self.monitor = self.socket.get_monitor_socket(_EVENTS, f"inproc://{secrets.token_hex(8)}")
        try:
            self.socket.connect(str(self.address))
        except zmq.ZMQError as error:
            self.close()
            raise KifumillError(f"cannot connect to {self.address} ({error}): check it") from None

    def _may_talk(self) -> bool:
        if not self._is_trusted:
            self._take_events()
        return self._is_trusted

    def _take_events(self) -> None:
        has_shaken_hands = False
        while self.monitor.poll(0):
            message = recv_monitor_message(self.monitor)
            event, detail = message["event"], int(message["value"])
            if event == zmq.EVENT_CONNECTED:
                self._descriptor = detail
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                has_shaken_hands, self._hang_ups = True, 0
            elif event & _ENDS:
                self._end()
            else:
                self._note_failed_handshake(event, detail)
        if has_shaken_hands and (not self._is_private or self._is_own_user()):
            self._is_trusted = self._is_news = True

    def _is_own_user(self) -> bool:
        user = peers.peer_user(self._descriptor)
        if self._retry_at is not None or self.monitor.poll(0):
            return False  # the connection has ended, so its descriptor may be another's by now
        self._unknown_owners = self._unknown_owners + 1 if user is None else 0
        if user == peers.own_user():
            return True
        self._end()
        self._refuse_other(user)
        if self._unknown_owners >= _HANG_UPS:
            raise OtherUserError(
                f"this system does not show whose {self.address} is: give both sides --keys"
            )
        return False

    def _refuse_other(self, user: int | None) -> None:
        if user is not None and user != peers.own_user():
            raise OtherUserError(
                f"{self.address} belongs to another user ({peers.user_name(user)}): connect to "
                "your own trainer, or give both sides --keys to work for that user's"
            )

    def _note_failed_handshake(self, event: int, detail: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise self._refusal(
                f"it does not list the key in {self._keys}: "
                "have one made with `kifumill keys DIR --trainer TRAINER_KEYS`"
            )
        if detail == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            raise self._refusal(
                "it runs without keys: give both sides the same --keys, or neither"
                if self._keys
                else "it admits only workers with a listed key: pass --keys DIR"
            )
        self._hang_ups += 1
        if self._is_private:  # another user's trainer hangs up on us without a word
            self._refuse_other(peers.listening_user(self.address))

    def _end(self) -> None:
        """Replies that have arrived can still be read, until the next attempt."""
        self._retry_at = self._retry_at or time.monotonic() + _RETRY_SECONDS

    def _refusal(self, reason: str) -> KifumillError:
        return KifumillError(f"the trainer at {self.address} refused us: {reason}")
