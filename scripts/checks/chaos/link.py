"""A loopback TCP relay that can be cut like a cable: bytes vanish, and nobody is told.

It can also flip a bit in the packets of batches and of acks.
"""

import random
import socket
import threading
from contextlib import suppress
from typing import Self


class Link:
    def __init__(self, far_port: int, seed: int = 0) -> None:
        self._far = ("127.0.0.1", far_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut = False
        self.swallowed_bytes = 0
        self.to_damage: list[bytes] = []
        """The names of messages. The next packet that holds the last of them is damaged."""
        self.flipped_bits = 0
        self._chance = random.Random(seed)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with near, suppress(OSError), socket.create_connection(self._far) as far:
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        """A connection that has lost bytes stays dead, so its user must notice and make another."""
        dead = False
        with suppress(OSError):
            while data := source.recv(2**16):
                if dead := dead or self.is_cut:
                    self.swallowed_bytes += len(data)
                else:
                    sink.sendall(self._damaged(data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _damaged(self, data: bytes) -> bytes:
        with suppress(IndexError):
            if self.to_damage[-1] in data:
                self.to_damage.pop()
                self.flipped_bits += 1
                bit = 1 << self._chance.randrange(8 * len(data))
                return (int.from_bytes(data) ^ bit).to_bytes(len(data))
        return data
