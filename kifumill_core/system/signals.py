"""What TERM, INT, USR1 and HUP mean to every kifumill process: stop in good order.

Slurm sends TERM twice at a time limit and a user may press Ctrl-C twice, so a second signal
changes nothing. Call these from the main thread.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

INTERRUPTED = 130
"""The exit status of a command that was stopped before it had done all that was asked."""


def stop_on_signals() -> threading.Event:
    """An event that any of the signals sets."""
    stop = threading.Event()
    # The handler may interrupt the main thread inside stop.wait(), while that holds the event's
    # lock. Setting the event from here would then deadlock.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def relay() -> None:
        while os.read(reader, 4096):
            stop.set()

    threading.Thread(target=relay, name="signals", daemon=True).start()
    _handle(lambda: os.write(writer, b"!"))
    return stop


def exit_on_signals(status: int = 0) -> None:
    """For start-up, while there is nothing to save: leave at once, even in mid-compile."""
    _handle(lambda: os._exit(status))


def interrupt_on_signals() -> None:
    """Each of the signals raises KeyboardInterrupt, so that drafts are cleared as after Ctrl-C."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    _handle(interrupt)


def exit_now(status: int) -> NoReturn:
    """Leave without unloading libraries, which a thread that loads a model may still be in."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _handle(action: Callable[[], object]) -> None:
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup is respected
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda *_: action())
