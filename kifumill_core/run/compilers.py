"""Compiling kernels on all cores, before the command that needs them begins.

The work comes in parts. A part is a function that uses some kernels once, and so leaves them in the
cache. Children take the parts in turn, and all that they share is files in the cache:

- A child runs only while its parent holds a *seat*. There is one for each core, however many
  commands start at once.
- A child holds a part's lock while it works on that part.
- A finished part has a *receipt*, which lists its kernels.
"""

import gc
import inspect
import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from kifumill_core.jit.cache import folder_of, kernels_in_use
from kifumill_core.jit.folders import cache_folders, cache_root, use_cache_folders
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.files import is_locked, try_lock, write_atomic
from kifumill_core.system.memory import memory_limit
from kifumill_core.system.process import ChildError, ask_child, serve
from kifumill_core.system.progress import LOG_SECONDS
from kifumill_core.system.signals import stop_on_signals

Part = Callable[[], object]
"""A function at the top level of a module, which uses some kernels and so compiles them."""

CHILD_BYTES = 600 << 20
_ROUND_SECONDS = 0.25
_LOCK_PATIENCE = 0.02  # seconds: looking at a lock takes it for an instant

log = logging.getLogger(__name__)


def compile_ahead(
    parts: Sequence[Part],
    stop: threading.Event | None = None,
    tell: Callable[[str], None] = log.info,
    *,
    one_core: bool = False,
) -> None:
    """Return once the cache has `parts`, or as soon as `stop` is set. Put the longest first.

    `tell` gets a line of progress now and then, and nothing if the cache had them all. `one_core`
    leaves the other cores to a process whose need is more urgent.
    """
    if not (wanted := [part for part in parts if not kernels_of(part)]):
        return
    pool, stop = _Pool(wanted, one_core), stop or threading.Event()
    tell(f"compiling kernels for this CPU, which happens once: 0 of {len(wanted)} parts are done")
    began = told = time.monotonic()
    while (left := pool.left()) and not pool.fault:
        pool.grow(left)
        if stop.wait(_ROUND_SECONDS):
            return
        if time.monotonic() >= told + LOG_SECONDS:
            told = time.monotonic()
            tell(f"compiling kernels: {len(wanted) - len(left)} of {len(wanted)} parts are done")
    if left:
        log.warning("compiling on one core, since a compiling process failed: %s", pool.fault)
        for part in left:
            _do(part)
    tell(f"compiled the kernels in {time.monotonic() - began:.0f} s")


def kernels_of(part: Part) -> list[Path]:
    """What a part's receipt lists. It is empty unless the cache has the receipt and all of those.

    A receipt is not enough, since scratch file systems delete old files one by one.
    """
    folders = cache_folders()
    for folder in folders:
        with suppress(OSError, ValueError):
            kernels = list(map(Path, (folder / _receipt(part)).read_text().splitlines()))
            if kernels and all(any((each / name).exists() for each in folders) for name in kernels):
                return kernels
    return []


def most_children() -> int:
    """One for each core, as far as half of the memory goes: the command itself needs some too."""
    memory = min(memory_limit().size // 2, psutil.virtual_memory().available)
    return max(1, min(usable_cores(), memory // CHILD_BYTES))


class _Order(msgspec.Struct):
    parts: list[str]
    folders: list[Path]


class _Pool:
    """This process's children. A thread waits for each, and holds its seat meanwhile."""

    def __init__(self, parts: list[Part], one_core: bool) -> None:
        self.fault = ""
        self._parts, self._seats = parts, most_children()
        self._most = 1 if one_core else self._seats
        self._threads: list[threading.Thread] = []
        self._reported: set[str] = set()  # on a full disk, a part is done and has no receipt

    def left(self) -> list[Part]:
        self._parts = [
            part for part in self._parts if not (_name(part) in self._reported or kernels_of(part))
        ]
        return self._parts

    def grow(self, left: list[Part]) -> None:
        """Start children on free seats, while there are parts that nobody has taken."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        untaken = sum(not is_locked(_lock(part)) for part in left)
        room = min(untaken, min(len(left), self._most) - len(self._threads))
        seats = cache_root() / folder_of(__file__)  # so each CPU model has its own
        try:
            for number in range(self._seats):
                if room <= 0:
                    break
                seats.mkdir(parents=True, exist_ok=True)
                if seat := try_lock(seats / f"seat-{number}.lock"):
                    thread = threading.Thread(target=self._employ, args=(seat, left), daemon=True)
                    thread.start()
                    self._threads.append(thread)
                    room -= 1
        except OSError as error:  # no space, or a file system without locks
            self.fault = str(error)

    def _employ(self, seat: BinaryIO, parts: list[Part]) -> None:
        order = _Order(list(map(_name, parts)), list(cache_folders()))
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with seat:
            try:
                self._reported.update(ask_child(__name__, order, b"", list[str], variables=threads))
            except (ChildError, OSError) as error:
                self.fault = str(error)


def _name(part: Part) -> str:
    return f"{part.__module__}:{part.__name__}"


def _receipt(part: Part) -> Path:
    """Its path within a cache folder, which any edit to what the part's module imports changes."""
    return folder_of(inspect.getfile(part)) / f"{part.__name__}.done"


def _lock(part: Part) -> Path:
    return cache_root() / _receipt(part).with_suffix(".lock")


def _do(part: Part) -> None:
    part()
    with suppress(OSError):
        receipt = cache_root() / _receipt(part)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(receipt, "\n".join(map(str, kernels_in_use)).encode(), durable=False)


def _take_parts(order: _Order, _: bytes) -> list[str]:
    """A child's work. It gives the parts that it has seen done."""
    stop_on_signals()  # and ignore the event: a signal to the whole job is the parent's to answer
    use_cache_folders(order.folders)
    gc.set_threshold(200_000)  # collecting at the usual pace takes a twentieth of the time
    done = []
    for name in order.parts:
        part = pkgutil.resolve_name(name)
        _lock(part).parent.mkdir(parents=True, exist_ok=True)
        if lock := try_lock(_lock(part), _LOCK_PATIENCE):
            with lock:
                if not kernels_of(part):
                    _do(part)
            done.append(name)
    return done


if __name__ == "__main__":
    serve(_Order, _take_parts)
