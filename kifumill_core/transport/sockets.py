"""ZeroMQ sockets, set up around the traps of libzmq 4.3.5. Both ends use these."""

import zmq

from kifumill_core.transport.address import Address
from kifumill_core.transport.wire import MAX_MESSAGE_BYTES

HIGH_WATER_MARK = 64
"""Messages queued for each peer, each way. A window must stay under half of it: ZeroMQ learns of
freed room only in steps of that half, and a ROUTER that thinks a queue is full drops the ack."""


def new_socket(context: zmq.Context, kind: int, address: Address) -> zmq.Socket:
    """A socket of a ZeroMQ `kind`, ready to bind or connect to `address`."""
    socket = context.socket(kind)
    socket.linger = 0  # the default hangs at exit
    socket.hwm = HIGH_WATER_MARK
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.ipv6 = address.is_ipv6
    # ZeroMQ's own heartbeats can abort a process whose ROUTER has a full queue.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 60
    socket.tcp_keepalive_intvl = 10
    return socket


def try_receive(socket: zmq.Socket) -> bytes | None:
    """The next frame, or None if none has come."""
    try:
        return socket.recv(zmq.NOBLOCK)
    except zmq.Again:
        return None


def discard_rest(socket: zmq.Socket) -> bool:
    """Drop the frames that remain of a message. Returns whether there were any."""
    any_left = bool(socket.rcvmore)
    while socket.rcvmore:
        socket.recv(copy=False)
    return any_left
