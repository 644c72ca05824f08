"""Work on a model, done in a child process: because it may crash, or because it holds the GIL.

Parsing a model and creating an ONNX Runtime session hold the GIL, so on a thread they would stop
play. The parent's side of the exchange holds it for no large copy.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import die_with_parent

Order = TypeVar("Order")
Result = TypeVar("Result")

_LENGTH_BYTES = 8
_REFUSED = 2


class ChildError(KifumillError):
    """The child ended with no result. The message is that of its KifumillError."""


class ChildCrashError(ChildError):
    """The message names the signal that ended the child, or is the last line that it printed."""


class ChildTimeoutError(ChildError):
    """The child ran out of time, and was killed."""


def ask_child(
    module: str,
    order: object,
    model: bytes,
    result_type: type[Result],
    *,
    seconds: float = threading.TIMEOUT_MAX,
    variables: Mapping[str, str] = {},
) -> Result:
    """Run a module that calls `serve`, for at most `seconds`, with extra environment variables.

    The order and the result are anything that msgspec can encode, and may hold NumPy arrays.
    """
    command = [sys.executable, "-P", "-m", module, str(os.getpid())]
    pipe, environment, late = subprocess.PIPE, {**os.environ, **variables}, threading.Event()
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment) as child,
    ):

        def give_up() -> None:
            late.set()
            child.kill()

        watchdog = threading.Timer(seconds, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            assert child.stdin and child.stdout
            with suppress(BrokenPipeError), child.stdin:  # its exit status tells why
                child.stdin.writelines([_with_length(encode_message(order)), model])
            result, status = child.stdout.read(), child.wait()
        finally:
            watchdog.cancel()
            child.kill()  # it ignores Ctrl-C, which may have brought us here
        if status and late.is_set():
            raise ChildTimeoutError(f"it did not end in {seconds:.0f} s")
        if status:
            errors.seek(0)
            raise _failure(status, errors.read().decode(errors="replace"))
    return decode_message(result, result_type)


def serve(order_type: type[Order], work: Callable[[Order, bytes], object]) -> None:
    """The child's whole life. It ends with its parent, and leaves Ctrl-C to it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    if os.getppid() != int(sys.argv[1]):
        return
    read = sys.stdin.buffer.read
    order = decode_message(read(int.from_bytes(read(_LENGTH_BYTES))), order_type)
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # whatever a library prints stays out of the result
        try:
            results.write(encode_message(work(order, read())))
        except KifumillError as error:
            print("\n" + " ".join(str(error).split()), file=sys.stderr)
            sys.exit(_REFUSED)


def _failure(status: int, printed: str) -> ChildError:
    last_words = printed.strip().rpartition("\n")[2] or f"exit status {status}"
    if status == _REFUSED:
        return ChildError(last_words)
    return ChildCrashError(signal.strsignal(-status) if status < 0 else last_words)


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES) + data


def encode_message(message: object) -> bytes:
    """MessagePack that may hold NumPy arrays."""

    def encode_array(array: Any) -> msgspec.msgpack.Ext:
        form = _with_length(msgspec.msgpack.encode((array.dtype.str, array.shape)))
        return msgspec.msgpack.Ext(0, form + array.tobytes())

    return msgspec.msgpack.encode(message, enc_hook=encode_array)


def decode_message(data: bytes, kind: type[Result]) -> Result:
    """The reverse of `encode_message`."""

    def decode_array(_: int, view: memoryview) -> Any:
        import numpy as np  # the command line imports this module, and should start fast

        start = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
        dtype, shape = msgspec.msgpack.decode(view[_LENGTH_BYTES:start])
        return np.frombuffer(view, dtype, offset=start).reshape(shape).copy()  # without the GIL

    return msgspec.msgpack.decode(data, type=kind, ext_hook=decode_array)
