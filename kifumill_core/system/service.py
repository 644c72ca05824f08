"""A child process that lives on and exchanges messages with its parent.

The parent holds a `Service`, and the child's module calls `run_service`. The child's log lines and
its KifumillError reach the parent as if they were the parent's own. It ends when the parent closes
it or dies. It is in a session of its own, so Ctrl-C reaches the parent alone.

A fork of the parent lets go of every service at once. It can neither talk to one nor end it, and
it does not keep one alive after the parent has died.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader, BufferedWriter
from pathlib import Path
from queue import SimpleQueue
from typing import IO, NoReturn, TypeVar

from kifumill_core.system.child import decode_message, encode_message
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging

Message = TypeVar("Message")

_DATA, _LOG, _REFUSAL = range(3)
_HEADER_BYTES = 9
_PACKAGES = Path(__file__).resolve().parents[2]
_PATIENCE_SECONDS = 15.0


def _write_frame(pipe: IO[bytes], kind: int, message: object) -> None:
    data = encode_message(message)
    pipe.writelines([bytes([kind]) + len(data).to_bytes(_HEADER_BYTES - 1), data])
    pipe.flush()


def _read_frame(pipe: IO[bytes]) -> tuple[int, bytes] | None:
    if len(header := pipe.read(_HEADER_BYTES)) < _HEADER_BYTES:
        return None
    data = pipe.read(length := int.from_bytes(header[1:]))
    return (header[0], data) if len(data) == length else None


class Service:
    """Starts `module`. Messages are anything that msgspec can encode, and may hold NumPy arrays."""

    def __init__(self, module: str) -> None:
        # Our packages come first, so that a user's generator.py or trainer.py cannot shadow them.
        path = os.pathsep.join(filter(None, [str(_PACKAGES), os.environ.get("PYTHONPATH")]))
        self._printed, self._owner = tempfile.TemporaryFile(), os.getpid()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
        _services.add(self)

    def send(self, message: object) -> None:
        """If the child has ended, the next `receive` says why."""
        self._check_owner()
        assert self._child.stdin
        with suppress(BrokenPipeError):
            _write_frame(self._child.stdin, _DATA, message)

    def receive(self, kind: type[Message]) -> Message:
        """Wait for the child's next message. Raises KifumillError if it refused or crashed."""
        self._check_owner()
        assert self._child.stdout
        while frame := _read_frame(self._child.stdout):
            if frame[0] == _DATA:
                return decode_message(frame[1], kind)
            if frame[0] == _REFUSAL:
                raise KifumillError(decode_message(frame[1], str))
            name, level, line = decode_message(frame[1], tuple[str, int, str])
            logging.getLogger(name).log(level, "%s", line)
        status = self._child.wait()
        self._printed.seek(0)
        last_line = self._printed.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else last_line or f"exit status {status}"
        raise KifumillError(f"a process of kifumill's ended early ({cause}): try again")

    def stop(self) -> None:
        """Tell the child to end. Any thread may, and a `receive` that waits then raises."""
        if os.getpid() == self._owner:
            self._child.terminate()

    def close(self) -> None:
        """End the child, and wait for it. In a forked copy of the parent it does nothing."""
        if os.getpid() != self._owner:
            return
        self.stop()
        try:
            self._child.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
        with suppress(BrokenPipeError), self._printed, self._child:  # closes the pipes, and reaps
            pass

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise KifumillError("this call began before a fork: make it again in this process")

    def _let_go(self) -> None:
        """In a fork. Closing a pipe's buffer would send half a message again, or wait for ever."""
        for pipe in (self._child.stdin, self._child.stdout):
            assert isinstance(pipe, BufferedReader | BufferedWriter)
            pipe.raw.close()
        self._child.returncode = 0  # it is not this process's child to wait for


def _let_go_of_all() -> None:
    for service in list(_services):
        service._let_go()


_services = weakref.WeakSet[Service]()
os.register_at_fork(after_in_child=_let_go_of_all)


class Parent(logging.Handler):
    """The child's end of the exchange. Any thread may send."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints stays out of the messages
        self._sending, self._inbox = threading.Lock(), SimpleQueue[bytes]()
        threading.Thread(target=self._listen, name="parent", daemon=True).start()

    def _listen(self) -> None:
        with os.fdopen(os.dup(0), "rb") as pipe:
            while frame := _read_frame(pipe):
                self._inbox.put(frame[1])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_PATIENCE_SECONDS)
        os._exit(1)

    def receive(self, kind: type[Message]) -> Message:
        """Wait for the parent's next message."""
        return decode_message(self._inbox.get(), kind)

    def send(self, message: object, kind: int = _DATA) -> None:
        with self._sending, suppress(BrokenPipeError):  # TERM is then on its way
            _write_frame(self._pipe, kind, message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.name, record.levelno, _printable(record.getMessage())), _LOG)


def _printable(text: str) -> str:
    """A file name that is not UTF-8 could not be sent as it is."""
    return text.encode(errors="replace").decode()


def run_service(work: Callable[[Parent], None]) -> NoReturn:
    """The child's whole life. It gets TERM when it is no longer wanted."""
    parent = Parent()
    start_logging(parent)
    try:
        work(parent)
    except (KifumillError, OSError) as error:
        parent.send(_printable(str(error)), _REFUSAL)
    os._exit(0)
