"""Reads the chunks that workers ask for, on a thread of its own, so that no ack waits for a model.

The serving thread calls `ask` and `forward`. It owns the ROUTER, and only passes frames on.
"""

import secrets
import threading
import time
from contextlib import suppress
from typing import Self

import zmq

from kifumill_core.transport import wire
from trainer.collector.downloads import OfferedFiles

_READY_CHUNKS = 128
_MOST_REQUESTS = 1 << 14
"""Beyond this a request is dropped, and its worker asks again."""


class ChunkReader:
    """Serves `files` while it is entered."""

    def __init__(self, context: zmq.Context, files: OfferedFiles) -> None:
        self._files = files
        self._requests: dict[tuple[bytes, wire.Fetch], None] = {}  # in order, and each once
        self._changed = threading.Condition()
        self._closing = False
        self.socket, self._outlet = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
        """Readable when there is something to `forward`."""
        for end in (self.socket, self._outlet):
            end.linger, end.hwm = 0, _READY_CHUNKS // 2
        self.socket.bind(address := f"inproc://{secrets.token_hex(8)}")
        self._outlet.connect(address)
        self._thread = threading.Thread(target=self._serve, name="chunk_reader", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        self._outlet.close()
        self.socket.close()

    def ask(self, peer: bytes, fetch: wire.Fetch) -> None:
        """Queue a worker's request."""
        with self._changed:
            if len(self._requests) < _MOST_REQUESTS:
                self._requests[peer, fetch] = None
                self._changed.notify()

    def forward(self, router: zmq.Socket) -> None:
        """Send the answers that are ready."""
        with suppress(zmq.Again):
            for _ in range(_READY_CHUNKS):
                frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
                router.send_multipart(frames, copy=False)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests or self._closing)
                if self._closing:
                    return
                peer, fetch = next(iter(self._requests))
                del self._requests[peer, fetch]
            chunk = self._files.chunk(fetch, time.time())
            while chunk and not self._closing:
                if self._outlet.poll(50, zmq.POLLOUT):
                    self._outlet.send_multipart([peer, wire.encode(chunk)])
                    break
