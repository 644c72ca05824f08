"""The one way in which kifumill runs one of its own modules as a child process.

The parent holds a `ChildProcess`, and the child a `Parent`. They exchange the frames of
`messages.py`. For a single question there are `ask_child` and `serve`, and for a child that lives
on there is `run_service`.

- The child has a process group of its own, so Ctrl-C reaches the parent alone.
- The child's standard input is its *lifeline*, a pipe to which nothing is written. It closes when
  the parent dies, however that happens, and the child then ends.
- A fork of the parent lets go of every child at once. It can neither talk to one nor end it, and
  it does not keep one alive after the parent has died.
"""

import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn, TypeVar

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.messages import (
    DATA,
    LOG,
    REFUSAL,
    Channel,
    Message,
    decode_message,
    encode_message,
)
from kifumill_core.system.signals import exit_now
from kifumill_core.system.text import as_text

Order = TypeVar("Order")

PATIENCE_SECONDS = 20.0
"""How long a child may take to stop in good order, once it is closed or its parent has died."""
_DYING_SECONDS = 10.0
"""A killed process that is stuck in a driver is not waited for any longer."""
_OUR_FOLDER = str(Path(__file__).resolve().parents[2])
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class ChildError(KifumillError):
    """The child gave no result. The message is that of the KifumillError that it raised."""


class ChildCrashError(ChildError):
    """The message names the signal that ended the child, or has the last line that it printed."""


class ChildTimeoutError(ChildError):
    """The child ran out of time."""


def _log_as_ours(logger: str, level: int, text: str) -> None:
    logging.getLogger(logger).log(level, "%s", text)


class ChildProcess:
    """Starts `python -m module`. Close it when it is no longer wanted.

    name: The last word of its command line, for whoever lists the processes.
    seconds: How long it has in all. After that, `receive` raises ChildTimeoutError.
    threads: For its numerical libraries, unless the user has set that. None leaves them alone.
    variables: Extra environment variables.
    output: Where its printing goes, as a file descriptor or `subprocess.PIPE`. By default it is
        kept out of sight, and only the last line is used, to explain a crash.
    on_log: Gets the logger's name, the level and the text of each line of its log, in `receive`.
    if_crashed: The message of a ChildCrashError, with {} for the cause.
    inherited: File descriptors that it holds open for as long as it lives.
    own_session: Whether it leads a session, by which even its orphaned descendants can be found.
    """

    def __init__(
        self,
        module: str,
        name: str = "",
        *,
        seconds: float | None = None,
        threads: int | None = 1,
        variables: Mapping[str, str] = {},
        output: int | None = None,
        on_log: Callable[[str, int, str], None] = _log_as_ours,
        if_crashed: str = "a process of kifumill's ended early ({}): try again",
        inherited: Sequence[int] = (),
        own_session: bool = False,
    ) -> None:
        self._owner, self._on_log, self._if_crashed = os.getpid(), on_log, if_crashed
        self._printed = tempfile.TemporaryFile() if output is None else None  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self.popen = subprocess.Popen(
                # -P keeps the current folder, and so a user's own trainer.py, off the path.
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), name],
                stdin=subprocess.PIPE,
                stdout=self._printed or output,
                stderr=subprocess.STDOUT,
                env={**_environment(threads), **variables},
                pass_fds=[theirs.fileno(), *inherited],
                start_new_session=own_session,
                process_group=None if own_session else 0,
            )
        _children.add(self)
        self._timeout: ChildTimeoutError | None = None
        self._timer = threading.Timer(seconds or 0, self._give_up, [seconds])
        self._timer.daemon = True
        if seconds is not None:
            self._timer.start()

    def send(self, message: object) -> None:
        """If the child has ended, the next `receive` says why."""
        self.send_bytes(encode_message(message))

    def send_bytes(self, data: bytes) -> None:
        """For `Parent.receive_bytes`. Unlike `send`, it makes no copy."""
        self._check_owner()
        self._channel.write(DATA, data)

    def receive(self, kind: type[Message]) -> Message:
        """Wait for the child's next message, of the type `kind`. Raises ChildError if it ends."""
        self._check_owner()
        while frame := self._channel.read():
            if frame[0] == DATA:
                return decode_message(frame[1], kind)
            if frame[0] == REFUSAL:
                raise ChildError(decode_message(frame[1], str))
            self._on_log(*decode_message(frame[1], tuple[str, int, str]))
        raise self._timeout or ChildCrashError(self._if_crashed.format(self._cause_of_end()))

    def stop(self) -> None:
        """Tell the child to end, by TERM. Any thread may, and a `receive` then raises."""
        if os.getpid() == self._owner:
            self.popen.terminate()

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if the child has not ended within `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self.popen.wait(seconds)
        return None

    def close(self, patience: float = PATIENCE_SECONDS) -> None:
        """Stop the child, and kill it if it takes over `patience` seconds. A fork does nothing."""
        if os.getpid() != self._owner:
            return
        self._timer.cancel()
        self.stop()
        self.wait(patience)
        self.popen.kill()
        self.wait(_DYING_SECONDS)
        self._let_go()

    def _give_up(self, seconds: float) -> None:
        self._timeout = ChildTimeoutError(f"it did not end in {seconds:.0f} s")
        self._channel.interrupt()

    def _cause_of_end(self) -> str | None:
        status, printed = self.wait(PATIENCE_SECONDS), ""
        if status and status < 0:
            return signal.strsignal(-status)
        if self._printed:
            self._printed.seek(0)
            printed = self._printed.read().decode(errors="replace")
        return printed.strip().rpartition("\n")[2] or f"exit status {status}"

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise KifumillError("this call began before a fork: make it again in this process")

    def _let_go(self) -> None:
        for file in filter(None, [self._channel, self.popen.stdin, self._printed]):
            file.close()


def _environment(threads: int | None) -> dict[str, str]:
    """The child finds this copy of kifumill, and finds it before a user's own generator.py."""

    def has_rival(folder: str) -> bool:
        names = () if folder == _OUR_FOLDER else ("generator", "trainer", "kifumill")
        return any(PathFinder.find_spec(name, [folder]) for name in names)

    folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), _OUR_FOLDER]
    variables = {"PYTHONPATH": os.pathsep.join(sorted(dict.fromkeys(folders), key=has_rival))}
    if threads and not os.environ.keys() & _THREAD_VARIABLES:
        variables |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return {**os.environ, **variables}


def _let_go_in_fork() -> None:
    for child in list(_children):
        child._let_go()
        child.popen.returncode = 0  # it is not this process's child to wait for


_children = weakref.WeakSet[ChildProcess]()
os.register_at_fork(after_in_child=_let_go_in_fork)


class Parent(logging.Handler):
    """The child's end of the exchange. As a log handler, it sends each line to the parent.

    When the lifeline closes, this process gets TERM, and has `PATIENCE_SECONDS` to stop.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter())
        os.set_inheritable(descriptor := int(sys.argv[1]), False)
        self._channel = Channel(socket.socket(fileno=descriptor))
        threading.Thread(target=self._watch_lifeline, name="lifeline", daemon=True).start()

    def die_together(self) -> None:
        """For a child with nothing to save: the lifeline's closing kills its process group.

        Linux sends that signal itself, so it comes even while a library holds the GIL.
        """
        if sys.platform == "linux":
            fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    def receive(self, kind: type[Message]) -> Message:
        """Wait for the parent's next message, of the type `kind`. Exits if the parent has gone."""
        return decode_message(self.receive_bytes(), kind)

    def receive_bytes(self) -> bytes:
        """For `ChildProcess.send_bytes`."""
        return (self._channel.read() or exit_now(1))[1]

    def send(self, message: object, kind: int = DATA) -> None:
        """Any thread may send."""
        self._channel.write(kind, encode_message(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.name, record.levelno, as_text(self.format(record))), LOG)

    def _watch_lifeline(self) -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(PATIENCE_SECONDS)
        os._exit(1)


def run_service(work: Callable[[Parent], None], *, shares_log: bool = True) -> NoReturn:
    """A child's whole life. The parent gets its log, and its KifumillError as a ChildError."""
    parent = Parent()
    if shares_log:
        start_logging(parent)
    try:
        work(parent)
    except (KifumillError, OSError) as error:
        parent.send(" ".join(as_text(str(error)).split()), REFUSAL)
    exit_now(0)


def ask_child(
    module: str,
    order: object,
    model: bytes,
    result_type: type[Message],
    *,
    seconds: float | None = None,
    variables: Mapping[str, str] = {},
) -> Message:
    """Have `module`, which calls `serve`, do work that may crash or that holds the GIL.

    `model` travels beside the order without being copied. See `ChildProcess` for the rest.
    """
    child = ChildProcess(
        module, seconds=seconds, threads=None, variables=variables, if_crashed="{}"
    )
    try:
        child.send(order)
        child.send_bytes(model)
        return child.receive(result_type)
    finally:
        child.close(patience=0)


def serve(order_type: type[Order], work: Callable[[Order, bytes], object]) -> NoReturn:
    """The whole life of a child of `ask_child`. `work` takes the order and the model."""

    def answer(parent: Parent) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Slurm passes Ctrl-C on to every process
        parent.die_together()
        parent.send(work(parent.receive(order_type), parent.receive_bytes()))

    run_service(answer, shares_log=False)
