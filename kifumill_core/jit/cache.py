"""How compiled functions are kept on disk.

Numba's own cache misses an edit to a callee in another file, and is not safe for many writers.
Here a module's functions live in a folder named by a hash of its source, of every kifumill source
that it imports, and of the CPU and compiler. Routines are kept as well as kernels, and each has a
lock, so processes that compile side by side do no work twice.
"""

import fcntl
import functools
import hashlib
import itertools
import logging
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import bytecode, caching, compiler
from numba.core.compiler_lock import global_compiler_lock

from kifumill_core.jit.folders import cache_folders, cache_root
from kifumill_core.jit.linking import callable_by_kernels, restored_routine, stored_routine
from kifumill_core.jit.sources import source_digest

__all__ = ["cache_on_disk", "cache_root", "folder_of", "kernels_in_use"]

kernels_in_use: set[Path] = set()
"""The index of each kernel that this process has loaded or compiled, within a cache folder."""

log = logging.getLogger(__name__)

# Numba tells functions of one name apart by this count, and we link code from many processes.
bytecode.FunctionIdentity._unique_ids = itertools.count(secrets.randbits(48))


@functools.cache
def folder_of(source: str) -> Path:
    """Where, within a cache folder, the module in that file keeps what it has compiled."""
    cpu = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    versions = (numba.__version__, llvmlite.__version__, np.__version__, sys.version)
    build = f"{source_digest(Path(source))}{cpu}{versions}{numba.config.BOUNDSCHECK}"
    return Path("kernels", f"{Path(source).stem}-{hashlib.sha256(build.encode()).hexdigest()[:20]}")


class _Stored:
    """One function's compiled forms, by their arguments' types. Numba's compiler lock guards it."""

    def __init__(self, dispatcher: Any, is_kernel: bool) -> None:
        self._dispatcher, self._is_kernel = dispatcher, is_kernel
        code = dispatcher.py_func.__code__
        self._name = f"{dispatcher.py_func.__qualname__}-{code.co_firstlineno}"
        if "<locals>" in self._name:
            raise TypeError(
                f"{self._name} is stored by name: give each closure its own __qualname__"
            )
        self._folder = folder_of(code.co_filename)  # now, before the file can be edited

    @global_compiler_lock
    def compile(self, arguments: tuple[Any, ...]) -> Any:
        """Stands in for the dispatcher's own method, and like it gives the entry point."""
        dispatcher = self._dispatcher
        if arguments not in dispatcher.overloads:
            compiled = self._load(arguments) or self._make(arguments)
            if self._is_kernel:
                kernels_in_use.add(self._folder / f"{self._name}.nbi")
                dispatcher.add_overload(compiled)
            else:
                dispatcher.overloads[arguments] = compiled = callable_by_kernels(compiled)
            context = dispatcher.targetctx
            context.insert_user_function(compiled.entry_point, compiled.fndesc, [compiled.library])
        return dispatcher.overloads[arguments].entry_point

    def _files(self, root: Path) -> Any:
        return caching.IndexDataCacheFile(str(root / self._folder), self._name, source_stamp=0)

    def _load(self, arguments: tuple[Any, ...]) -> Any:
        """It needs no lock, since files appear whole."""
        restore = compiler.CompileResult._rebuild if self._is_kernel else restored_routine
        for root in cache_folders():
            with suppress(Exception):  # a file torn by a power cut can fail in any way
                if stored := self._files(root).load(arguments):
                    compiled = restore(self._dispatcher.targetctx, *stored)
                    if compiled.signature.args == arguments:  # a mended index reuses file names
                        return compiled
        return None

    def _make(self, arguments: tuple[Any, ...]) -> Any:
        if self._dispatcher.is_compiling:  # it would wait for its own lock
            raise TypeError(f"{self._name} calls itself: compiled code may not recurse")
        lock = cache_root() / self._folder / f"{self._name}.lock"
        with self._dispatcher._compiling_counter, _sole_writer(lock):
            if compiled := self._load(arguments):  # another process made it while we waited
                return compiled
            _announce_compiling()
            compiled = self._dispatcher._compiler.compile(arguments, None)
            if compiled.library.has_dynamic_globals:
                raise TypeError(f"{self._name} holds an address: pass large arrays as arguments")
            stored = compiled._reduce() if self._is_kernel else stored_routine(compiled)
            files = self._files(cache_root())
            with suppress(OSError):  # a full disk costs the next start some time, nothing more
                try:
                    files.load(None)
                except Exception:  # the index is torn
                    files.flush()
                files.save(arguments, stored)
            return compiled


@functools.cache
def _announce_compiling() -> None:
    log.info("compiling kernels for this CPU, which happens once")


@contextmanager
def _sole_writer(lock: Path) -> Iterator[None]:
    """Nested locks go from caller to callee, and nothing recurses, so they cannot deadlock."""
    with ExitStack() as stack:
        with suppress(OSError):  # no space, or a file system without locks
            lock.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(lock.open("ab")), fcntl.LOCK_EX)
        yield


def cache_on_disk(dispatcher: Any, *, is_kernel: bool) -> None:
    """Make a Numba dispatcher keep a kernel's machine code, or a routine's LLVM code."""
    dispatcher.compile = _Stored(dispatcher, is_kernel).compile
