"""Keeping descriptors for the collector's own files, however many workers connect.

ZeroMQ accepts connections until none is left, and then nothing can be stored for anyone. So a
thread hangs up on those that come too near the limit. Their workers try again.
"""

import logging
import resource
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

log = logging.getLogger(__name__)

AMPLE_DESCRIPTORS = 8192
_MOST_DESCRIPTORS = 1 << 16
_RESERVE = 128


def raise_descriptor_limit() -> int:
    """Returns the limit that is now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    return max(soft, most)


@contextmanager
def turn_away_surplus(router: zmq.Socket, limit: int, count: Callable[[], None]) -> Iterator[None]:
    """Enter before the socket is bound. `count` is called, on our thread, for each hang-up."""
    events = zmq.EVENT_ACCEPTED | zmq.EVENT_MONITOR_STOPPED
    monitor = router.get_monitor_socket(events, f"inproc://{secrets.token_hex(8)}")
    crowded = limit - min(_RESERVE, limit // 2)

    def watch() -> None:
        told = False
        while (message := recv_monitor_message(monitor))["event"] == zmq.EVENT_ACCEPTED:
            if message["value"] < crowded:  # a new descriptor is the lowest that is free
                continue
            _hang_up(int(message["value"]))
            count()
            if not told:
                log.error("turning workers away at %d open files: raise `ulimit -Hn`", limit)
                told = True

    thread = threading.Thread(target=watch, name="connections", daemon=True)
    thread.start()
    try:
        yield
    finally:
        router.disable_monitor()
        thread.join()
        monitor.close(0)


def _hang_up(descriptor: int) -> None:
    """ZeroMQ owns the descriptor, and closes it when it finds the connection ended."""
    with suppress(OSError):
        connection = socket.socket(fileno=descriptor)
        try:
            connection.shutdown(socket.SHUT_RDWR)
        finally:
            connection.detach()
