"""One socket from a worker to its trainer, and where that trainer is. For one thread."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked
from kifumill_core.system.logs import warn_once
from kifumill_core.transport import keys, wire
from kifumill_core.transport.address import Address, read_notice
from kifumill_core.transport.sockets import discard_rest, new_socket, try_receive

log = logging.getLogger(__name__)

_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_HANG_UPS = 8
"""A trainer with another key can only hang up. So many in a row are not chance."""


class Target:
    """What `--connect` names: a fixed address, or a run folder that says where its trainer is."""

    def __init__(self, text: str, settings: DeliverySettings) -> None:
        self._settings = settings
        self.folder = None if "://" in text else Path(text)
        self._fixed = None if self.folder else Address.parse(text)
        self._text = text
        self._report_time: int | None = None
        if self.folder and not self.folder.is_dir():
            _check_could_be_a_run(self.folder)
        if self._fixed and not (self._fixed.port and self._fixed.host != "0.0.0.0"):
            raise KifumillError(f"cannot connect to {text}: give the trainer's own host and port")
        if self._fixed:
            self._fixed.check_access(settings)
        if settings.keys:
            keys.own_keys(Path(settings.keys), "worker")
            keys.trainer_public_key(Path(settings.keys))

    def __str__(self) -> str:
        return self._text

    def address(self) -> Address | None:
        """None while the run folder names no trainer."""
        if self.folder is None:
            return self._fixed
        notice = read_notice(RunFolder(self.folder, ""))
        if notice is None:
            return None
        address = notice.address_from(socket.gethostname())
        address.check_access(self._settings)
        return address

    def is_served_at(self, address: Address) -> bool:
        """A copy of a live run has the original's notice, but no lock held and no new reports."""
        if self.folder is None:
            return True
        run = RunFolder(self.folder, "")
        is_served, notice = is_locked(run.collector_lock), read_notice(run)
        if notice is None or notice.address_from(socket.gethostname()) != address:
            return False
        if not is_served and notice.host != socket.gethostname():  # its lock may not show here
            with suppress(OSError), run.collector_report.open("rb") as report:
                earlier, self._report_time = (
                    self._report_time,
                    os.fstat(report.fileno()).st_mtime_ns,
                )
                is_served = earlier not in (None, self._report_time)
        if is_served:
            self._report_time = None
        return is_served


def _check_could_be_a_run(path: Path) -> None:
    if path.exists():
        raise KifumillError(f"{path} is a file: connect to a run folder or to tcp://HOST:PORT")
    host, _, port = str(path).rpartition(":")
    if host and port.isdigit():
        raise KifumillError(f"there is no folder {path}: for an address, write tcp://{path}")


class Connection:
    """ZeroMQ reconnects by itself. `send` never blocks: what cannot go is dropped, to be resent."""

    def __init__(self, context: zmq.Context, address: Address, settings: DeliverySettings) -> None:
        self.address = address
        self._keys = Path(settings.keys) if settings.keys else None
        self.hang_ups = 0
        """Handshakes that the other side has cut short, since the last that succeeded."""
        self.is_checked = False
        """Whether the trainer on this connection has shown that it knows checked frames."""
        curve = self._keys and (
            keys.own_keys(self._keys, "worker"),
            keys.trainer_public_key(self._keys),
        )
        self.socket = new_socket(context, zmq.DEALER, address)
        self.socket.immediate = True  # queue nothing for a trainer that is not there
        self.socket.reconnect_ivl = 200
        if curve:
            (self.socket.curve_publickey, self.socket.curve_secretkey), server_key = curve
            self.socket.curve_serverkey = server_key
        # pyzmq's default name is built from a descriptor number, which a new socket may reuse.
        self.monitor = self.socket.get_monitor_socket(_EVENTS, f"inproc://{secrets.token_hex(8)}")
        try:
            self.socket.connect(str(address))
        except zmq.ZMQError as error:
            self.close()
            raise KifumillError(f"cannot connect to {address} ({error}): check it") from None

    def send(self, message: wire.Message) -> bool:
        """False if the message was dropped."""
        try:
            self.socket.send(wire.encode(message, self.is_checked), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def replies(self) -> Iterator[wire.Reply]:
        """Those that have arrived. Raises KifumillError over another protocol version."""
        while (frame := try_receive(self.socket)) is not None:
            discard_rest(self.socket)
            try:
                reply = wire.decode_reply(frame)
                self.is_checked |= wire.is_checked(frame)
                yield reply
            except wire.VersionError as error:
                raise KifumillError(f"the trainer at {self.address} refused us: {error}") from None
            except wire.WireError as error:
                warn_once(log, f"ignored a reply from {self.address}: {error}")

    def has_reconnected(self) -> bool:
        """Whether a handshake has succeeded since the last call. Raises if one was refused."""
        succeeded = False
        while self.monitor.poll(0):
            message = recv_monitor_message(self.monitor)
            event, detail = message["event"], message["value"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                succeeded, self.hang_ups, self.is_checked = True, 0, False
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise self._refusal(
                    f"it does not list the key in {self._keys}: "
                    "have one made with `kifumill keys DIR --trainer TRAINER_KEYS`"
                )
            elif detail == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
                raise self._refusal(
                    "it runs without keys: give both sides the same --keys, or neither"
                    if self._keys
                    else "it admits only workers with a listed key: pass --keys DIR"
                )
            else:
                self.hang_ups += 1
        if succeeded:  # the event comes a moment before the socket will take a message
            self.socket.poll(50, zmq.POLLOUT)
        return succeeded

    def check_trainer_key(self) -> None:
        """For a worker that has never got through: later, hang-ups are more likely a bad link."""
        if self._keys and self.hang_ups >= _HANG_UPS:
            raise self._refusal(
                f"it hangs up on every handshake, so {self._keys}/trainer.key is not its key, or "
                "it runs without keys: give both sides the same --keys, unless its log says that "
                "it turns workers away"
            )

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close()

    def _refusal(self, reason: str) -> KifumillError:
        return KifumillError(f"the trainer at {self.address} refused us: {reason}")
