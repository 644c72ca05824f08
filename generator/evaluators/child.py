"""Slow work on a model, done in a child process.

Parsing a model and creating an ONNX Runtime session hold the GIL, so on a thread they would stop
play. The parent's side of the exchange holds it for no large copy.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np

from kifumill_core.system.errors import KifumillError

Order = TypeVar("Order")
Result = TypeVar("Result")

_SET_PARENT_DEATH_SIGNAL = 1
_LENGTH_BYTES = 8


class ChildError(KifumillError):
    """The child ended with no result. The message is the last that it printed."""


def ask_child(
    module: str, order: object, model: bytes, result_type: type[Result], **variables: str
) -> Result:
    """Run a module that calls `serve`, with these extra environment variables."""
    command = [sys.executable, "-P", "-m", module, str(os.getpid())]
    pipe, environment = subprocess.PIPE, os.environ | variables
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment) as child,
    ):
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError), child.stdin:  # its exit status tells why
            child.stdin.writelines([_with_length(_encode(order)), model])
        result = child.stdout.read()
        if child.wait():
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
            raise ChildError(lines[-1] if lines else f"exit status {child.returncode}")
    return _decode(result, result_type)


def serve(order_type: type[Order], work: Callable[[Order, bytes], object]) -> None:
    """The child's whole life. It ends with its parent, and leaves Ctrl-C to it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # a watching thread would never get the GIL
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        return
    read = sys.stdin.buffer.read
    order = _decode(read(int.from_bytes(read(_LENGTH_BYTES))), order_type)
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # whatever a library prints stays out of the result
        try:
            results.write(_encode(work(order, read())))
        except KifumillError as error:
            sys.exit(str(error))


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _encode(message: object) -> bytes:
    def encode_array(array: np.ndarray) -> msgspec.msgpack.Ext:
        form = _with_length(msgspec.msgpack.encode((array.dtype.str, array.shape)))
        return msgspec.msgpack.Ext(0, form + array.tobytes())

    return msgspec.msgpack.encode(message, enc_hook=encode_array)


def _decode(data: bytes, kind: type[Result]) -> Result:
    def decode_array(_: int, view: memoryview) -> Any:
        start = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
        dtype, shape = msgspec.msgpack.decode(view[_LENGTH_BYTES:start])
        return np.frombuffer(view, dtype, offset=start).reshape(shape).copy()  # without the GIL

    return msgspec.msgpack.decode(data, type=kind, ext_hook=decode_array)
