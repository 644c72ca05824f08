"""What a parent and its child process say to each other: MessagePack, in frames on a socket."""

import os
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

Message = TypeVar("Message")

DATA, LOG, REFUSAL = range(3)
"""The kinds of frame: a message, a line of the child's log, and why the child gives up."""
_LENGTH_BYTES = 8
_ARRAY, _PATH = range(2)


class Channel:
    """One end of the socket. Any thread may write, and one may read.

    Neither holds the GIL for a large copy, so a worker plays on while a model goes through.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._reader, self._writing = end, end.makefile("rb"), threading.Lock()

    def write(self, kind: int, data: bytes) -> None:
        """If the other end has gone, nothing happens: the next `read` tells."""
        with self._writing, suppress(ConnectionError):
            self._socket.sendall(bytes([kind]) + _length(data))
            self._socket.sendall(data)

    def read(self) -> tuple[int, bytes] | None:
        """Wait for the next frame, and give its kind and content. None once there are no more."""
        with suppress(ConnectionError):
            if len(header := self._reader.read(1 + _LENGTH_BYTES)) > _LENGTH_BYTES:
                data = self._reader.read(length := int.from_bytes(header[1:]))
                return (header[0], data) if len(data) == length else None
        return None

    def interrupt(self) -> None:
        """From any thread: make a `read` or a `write` that is waiting return."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.raw.close()  # in a fork, a thread that is gone may hold the buffer's lock
        self._socket.close()


def encode_message(message: object) -> bytes:
    """`message` is anything that msgspec can encode, and may hold paths and NumPy arrays."""

    def encode_other(value: Any) -> object:
        if isinstance(value, Path):
            return msgspec.msgpack.Ext(_PATH, os.fsencode(value))
        if not hasattr(value, "__len__"):  # one of NumPy's scalars
            return value.item()
        form = msgspec.msgpack.encode((value.dtype.str, value.shape))
        return msgspec.msgpack.Ext(_ARRAY, _length(form) + form + value.tobytes())

    return msgspec.msgpack.encode(message, enc_hook=encode_other)


def decode_message(data: bytes, kind: type[Message]) -> Message:
    """The reverse of `encode_message`, for a message of the type `kind`."""

    def decode_other(code: int, view: memoryview) -> Any:
        if code == _PATH:
            return Path(os.fsdecode(bytes(view)))
        import numpy as np  # the command line imports this module, and should start fast

        start = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
        dtype, shape = msgspec.msgpack.decode(view[_LENGTH_BYTES:start])
        return np.frombuffer(view, dtype, offset=start).reshape(shape).copy()  # without the GIL

    return msgspec.msgpack.decode(data, type=kind, ext_hook=decode_other)


def _length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES)
