"""Answers requests that need the disk on a thread of its own, so that no ack waits for them.

One responder reads the chunks of downloads, and another hands out start positions. The serving
thread calls `ask` and `forward`. It owns the ROUTER, and only passes frames on.
"""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Generic, Self, TypeVar

import zmq

from kifumill_core.transport import wire

Request = TypeVar("Request", bound=wire.Message)

_READY_REPLIES = 128
_MOST_REQUESTS = 1 << 14
"""Beyond this a request is dropped, and its worker asks again."""
_IDLE_SECONDS = 1.0


class Responder(Generic[Request]):
    """While it is entered, `answer` gets up to `at_once` requests, or none after an idle second.

    It gives a reply or None for each.
    """

    def __init__(
        self,
        context: zmq.Context,
        answer: Callable[[Sequence[Request]], Sequence[wire.Message | None]],
        at_once: int = 1,
    ) -> None:
        self._answer, self._at_once = answer, at_once
        self._requests: dict[tuple[bytes, bytes], Request] = {}  # in order, and each once
        self._changed = threading.Condition()
        self._closing = False
        self.socket, self._outlet = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
        """Readable when there is something to `forward`."""
        for end in (self.socket, self._outlet):
            end.linger, end.hwm = 0, _READY_REPLIES // 2
        self.socket.bind(address := f"inproc://{secrets.token_hex(8)}")
        self._outlet.connect(address)
        self._executor = ThreadPoolExecutor(1, "responder")

    def __enter__(self) -> Self:
        self._serving = self._executor.submit(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._executor.shutdown()
        self._outlet.close()
        self.socket.close()

    def ask(self, peer: bytes, request: Request) -> None:
        """Queue a worker's request."""
        with self._changed:
            if len(self._requests) < _MOST_REQUESTS:
                self._requests[peer, wire.encode(request)] = request
                self._changed.notify()

    def forward(self, router: zmq.Socket) -> None:
        """Send the replies that are ready. Raises what has ended the responder's thread."""
        if self._serving.done():
            self._serving.result()
        with suppress(zmq.Again):
            for _ in range(_READY_REPLIES):
                frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
                router.send_multipart(frames, copy=False)

    def _run(self) -> None:
        while not self._closing:
            self._serve_round()

    def _serve_round(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._requests or self._closing, _IDLE_SECONDS)
            keys = list(islice(self._requests, self._at_once))
            requests = [self._requests.pop(key) for key in keys]
        for (peer, _), reply in zip(keys, self._answer(requests), strict=True):
            while reply and not self._closing:
                if self._outlet.poll(50, zmq.POLLOUT):
                    self._outlet.send_multipart([peer, wire.encode(reply)])
                    break
