"""Waking a thread that waits on ZeroMQ sockets, from another thread."""

import socket
from contextlib import suppress

import zmq


class Waker:
    """One thread calls `wait`, and any may call `wake`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()

    def wait(self, sockets: list[zmq.Socket], seconds: float) -> None:
        """Return when a socket has a message, `wake` has been called, or the time is up."""
        zmq.select([*sockets, self._reader], [], [], max(seconds, 0.001))
        with suppress(BlockingIOError):
            self._reader.recv(4096, socket.MSG_DONTWAIT)

    def wake(self) -> None:
        with suppress(OSError):  # it has been woken enough already, or is closed
            self._writer.send(b"!", socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
