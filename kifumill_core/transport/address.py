"""Trainer addresses: which ones need keys, and how a run folder leads to its trainer."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

import msgspec

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored, write_stored

NOTICE_FORMAT = 1

# Narrower than ZeroMQ's own syntax, whose `source;destination` form would slip past the guard.
_ADDRESS = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\*|\d{1,5})", re.ASCII)
_EVERY_INTERFACE = ("0.0.0.0", "[::]")


def is_private(settings: DeliverySettings) -> bool:
    """Whether this side talks only to its own user, and so only on loopback. It is the default."""
    return not (settings.keys or settings.insecure)


class Address(NamedTuple):
    """A TCP host and port."""

    host: str
    port: int
    """0 asks for any free port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `tcp://HOST:PORT`, where either may be `*`."""
        match = _ADDRESS.fullmatch(text.strip())
        if match is None or (port := int(match[2].replace("*", "0"))) > 65535:
            raise KifumillError(f"{text!r} is not an address: write it like tcp://127.0.0.1:5555")
        return cls({"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(match[1].lower(), match[1]), port)

    def __str__(self) -> str:
        return f"tcp://{self.host}:{self.port or '*'}"

    @property
    def is_ipv6(self) -> bool:
        return self.host.startswith("[")

    @property
    def is_loopback(self) -> bool:
        """A name is never taken for loopback: it may resolve otherwise the next time."""
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    def check_access(self, settings: DeliverySettings) -> None:
        """Refuse an address beyond loopback that has neither keys nor `insecure`."""
        if is_private(settings) and not self.is_loopback:
            raise KifumillError(
                f"{self} is not loopback, so it needs keys: make them with `kifumill keys DIR` "
                "and pass --keys DIR, or pass --insecure on a network that you trust"
            )


class Notice(msgspec.Struct, frozen=True):
    """Where a run's collector listens."""

    format: int
    bound: str
    host: str

    def address_from(self, own_host: str) -> Address:
        """Where a worker on `own_host` should connect."""
        address = Address.parse(self.bound)
        if address.host not in _EVERY_INTERFACE:
            return address
        return Address("127.0.0.1" if own_host == self.host else self.host, address.port)


def post_notice(run: RunFolder, bound: Address) -> None:
    """Tell the workers that watch the run folder where the collector listens."""
    notice = Notice(NOTICE_FORMAT, str(bound), socket.gethostname())
    write_stored(run.notice, notice, durable=False)


def read_notice(run: RunFolder) -> Notice | None:
    """None when no trainer is there. One that was killed leaves its notice behind."""
    try:
        return read_stored(run.notice, Notice, NOTICE_FORMAT)
    except OSError:
        return None
