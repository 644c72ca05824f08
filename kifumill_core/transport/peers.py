"""Which user is at the other end of a loopback connection.

Both ends of such a connection are sockets of this machine's kernel, which knows who owns each. So
no secret has to be made, stored or found, and a user is the same user under any home folder.
"""

import ipaddress
import os
import pwd
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kifumill_core.transport.address import Address

# See sock_diag(7) and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_EVERY_STATE = 0xFFFF_FFFF
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")
"""A netlink message's length, type and flags."""
_REQUEST = struct.Struct("=BB2xI4s16s16s4x8s")
"""The family, protocol, states, both ports, both hosts and a cookie."""
_ANSWER = struct.Struct("=4x4s56xII")
"""Both ports, the owner and the inode."""


class _End(NamedTuple):
    host: bytes
    """4 bytes for IPv4 and 16 for IPv6."""
    port: int

    @classmethod
    def of(cls, host: str | bytes, port: int) -> "_End":
        address = ipaddress.ip_address(host)
        return cls((getattr(address, "ipv4_mapped", None) or address).packed, port)


class _Entry(NamedTuple):
    user: int
    inode: int
    """0 once the socket is closed. Its owner then reads as root, whoever it was."""


def peer_user(descriptor: int) -> int | None:
    """The user who owns the other end of a TCP socket. None if it has gone, or is elsewhere."""
    try:
        with borrowed_socket(descriptor) as connection:
            if connection.family not in (socket.AF_INET, socket.AF_INET6):
                return None
            theirs = _End.of(*connection.getpeername()[:2])
            ours = _End.of(*connection.getsockname()[:2])
    except OSError:
        return None
    return _owner(theirs, ours)


def listening_user(address: Address) -> int | None:
    """The user who listens at a loopback address just now, if one does."""
    local = _End.of(address.host.strip("[]"), address.port)
    return _owner(local, _End(bytes(len(local.host)), 0))


def own_user() -> int:
    """The owner of the sockets that this process makes."""
    return os.geteuid()


def user_name(user: int) -> str:
    """For a message. A user without an account goes by number."""
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"uid {user}"


@contextmanager
def borrowed_socket(descriptor: int) -> Iterator[socket.socket]:
    """A socket that ZeroMQ owns, and which stays open. Raises OSError if it is closed already."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def _owner(local: _End, remote: _End) -> int | None:
    entry = _ask_kernel(local, remote) or _search_tables(local, remote)
    return entry.user if entry and entry.inode else None


def _ask_kernel(local: _End, remote: _End) -> _Entry | None:
    """Takes the same time however many sockets the machine has."""
    family = socket.AF_INET if len(local.host) == 4 else socket.AF_INET6
    ports = struct.pack("!HH", local.port, remote.port)
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, _EVERY_STATE, ports, local.host, remote.host, _NO_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + request)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found_ports, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # If there is no such connection, the kernel answers with a listener on the local port.
    return _Entry(user, inode) if found_ports == ports else None


def _search_tables(local: _End, remote: _End) -> _Entry | None:
    """Slower, but it is all that a sandbox or a kernel without the `tcp_diag` module offers."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines():
                if f":{local.port:04X} " not in line:
                    continue
                fields = line.split()
                if (_table_end(fields[1]), _table_end(fields[2])) == (local, remote):
                    return _Entry(int(fields[7]), int(fields[9]))
    return None


def _table_end(text: str) -> _End:
    """From HOST:PORT in hexadecimal. The host is printed as 32-bit words in the CPU's order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return _End.of(struct.pack(f"={len(words)}I", *words), int(port, 16))
