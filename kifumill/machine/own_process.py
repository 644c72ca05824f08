"""Calls a function in a process of its own, so that a crash or a hang costs only that call."""

import faulthandler
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import psutil

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.process import ChildProcess, Parent, run_service
from kifumill_core.system.text import one_line

Result = TypeVar("Result")


def in_own_process(
    function: Callable[..., Result],
    *arguments: object,
    seconds: float | None = None,
    log: Path | None = None,
) -> Result:
    """Any failure comes back as a ChildError, and so do a crash and running over `seconds`.

    `function` lies at the top level of a module. Its arguments and its result travel as messages,
    and are decoded by its annotations.

    No process that it starts outlives the call. What they print is added to `log`, and so is the
    traceback of a failure, a crash or a hang.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    with log.open("ab") if log else open(2, "wb", closefd=False) as output:
        child = ChildProcess(
            __name__,
            seconds=seconds,
            threads=None,
            output=output.fileno(),
            if_crashed="its process crashed ({})",
            own_session=True,
        )
    try:
        child.send((f"{function.__module__}:{function.__name__}", len(arguments), deadline, log))
        for argument in arguments:
            child.send(argument)
        return child.receive(get_type_hints(function).get("return", Any))
    finally:
        _kill_descendants(child.popen.pid)
        child.close(patience=0)


def _answer(parent: Parent) -> None:
    parent.die_together()
    name, count, deadline, log = parent.receive(tuple[str, int, float | None, Path | None])
    if log:
        start_logging()
        faulthandler.enable()
        if deadline:
            faulthandler.dump_traceback_later(max(0.01, deadline - time.monotonic() - 0.5))
    try:
        hints = get_type_hints(function := pkgutil.resolve_name(name))
        kinds = chain((kind for key, kind in hints.items() if key != "return"), repeat(Any))
        result = function(*(parent.receive(next(kinds)) for _ in range(count)))
    except Exception as error:  # the back ends' errors share no base class
        if log:
            traceback.print_exception(_with_causes(error))
        raise KifumillError(one_line(error)) from None
    finally:
        sys.stdout.flush()  # the parent kills this process as soon as it has the answer
    parent.send(result)


def _with_causes(error: BaseException) -> BaseException:
    """Undo each `from None`, which hides a library's own error from users, for the log's sake."""
    link: BaseException | None = error
    while link:
        link.__suppress_context__ = False
        link = link.__context__
    return error


def _kill_descendants(leader: int) -> None:
    """Orphans are no longer in the leader's tree, but are still in its session."""
    tree = set()
    with suppress(psutil.Error):
        tree = {each.pid for each in psutil.Process(leader).children(recursive=True)}
    for pid in psutil.pids():
        with suppress(OSError):
            if pid in tree or os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    run_service(_answer, shares_log=False)
