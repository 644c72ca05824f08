"""Where compiled kernels are kept.

Numba's own cache misses an edit to a callee in another file, and is not safe for many writers.
Here a module's kernels live in a folder named by a hash of its source, of every kifumill source
that it imports, and of the CPU and compiler. A lock lets one process compile while others wait.
The folder is under the user's cache, so a read-only install works.
"""

import ast
import fcntl
import functools
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

_ROOT = Path(__file__).resolve().parents[2]
_locked: set[Path] = set()  # guarded by Numba's compiler lock

log = logging.getLogger(__name__)


@functools.cache
def cache_root() -> Path:
    """The first writable of $KIFUMILL_CACHE, the user's cache and a private temporary folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    wanted = Path(os.environ.get("KIFUMILL_CACHE") or Path(user_cache, "kifumill"))
    for folder in (wanted, Path(tempfile.gettempdir(), f"kifumill-{os.getuid()}")):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if folder == wanted or folder.stat().st_uid == os.getuid():  # it holds code
                return folder
    return Path(tempfile.mkdtemp(prefix="kifumill-"))


def source_digest(path: Path, root: Path = _ROOT) -> str:
    """A hash of a module and of what it imports, directly or not, from the packages in `root`."""
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        if (current := waiting.pop()) not in sources:
            sources[current] = current.read_bytes()
            waiting += _imported_files(sources[current], current, root)
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


@functools.cache
def _imported_files(source: bytes, path: Path, root: Path) -> list[Path]:
    """The modules and packages under `root` that the module at `path` names in any import."""
    modules: list[Path] = []
    for statement in _statements(ast.parse(source)):
        if isinstance(statement, ast.Import):
            for alias in statement.names:  # `import a.b` also binds `a`
                parts = alias.name.split(".")
                modules += (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
        elif isinstance(statement, ast.ImportFrom):
            package = path.parents[statement.level - 1] if statement.level else root
            module = package.joinpath(*(statement.module or "").split("."))
            modules += [module, *(module / alias.name for alias in statement.names)]
    files = (file for name in modules for file in (name.with_suffix(".py"), name / "__init__.py"))
    return [file for file in files if file.is_file()]


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Every statement, at any depth. Expressions hold no import, and are most of a tree."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


@functools.cache
def _folder(source: str) -> Path:
    cpu = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    build = (cpu, numba.__version__, np.__version__, sys.version, numba.config.BOUNDSCHECK)
    key = hashlib.sha256(f"{source_digest(Path(source))}{build}".encode()).hexdigest()[:20]
    return cache_root() / "kernels" / f"{Path(source).stem}-{key}"


class _Locator(caching._CacheLocator):
    def __init__(self, function: Any, source: str) -> None:
        self._py_file, self._line = source, function.__code__.co_firstlineno
        self._path = _folder(source)

    @classmethod
    def from_function(cls, function: Any, source: str) -> "_Locator":
        return cls(function, source)

    def get_cache_path(self) -> str:
        return str(self._path)

    def get_source_stamp(self) -> int:
        return 0  # the folder's name already says which source this is

    def get_disambiguator(self) -> str:
        return str(self._line)


class _Implementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    _impl_class = _Implementation

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:  # a file torn by a power cut can fail in any way: compile it again
            with suppress(OSError):
                self.flush()
            compiled = None
        if compiled is None:
            _announce_compiling()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs the next start some time, nothing more
            super().save_overload(signature, compiled)


@functools.cache
def _announce_compiling() -> None:
    log.info("compiling kernels for this CPU: this happens once, and can take a minute or two")


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Nested locks follow the order of imports, so they cannot deadlock."""
    if folder in _locked:
        yield
        return
    lock = None
    with suppress(OSError):  # no space, or a file system without locks
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
        fcntl.flock(lock, fcntl.LOCK_EX)
    _locked.add(folder)
    try:
        yield
    finally:
        _locked.remove(folder)
        if lock is not None:
            lock.close()


def cache_on_disk(dispatcher: Any) -> None:
    """Make a Numba dispatcher keep its machine code in its module's folder."""
    dispatcher._cache = _Cache(dispatcher.py_func)
    folder, compile_unlocked = Path(dispatcher._cache.cache_path), dispatcher.compile

    def compile_locked(signature: Any) -> Any:
        with global_compiler_lock, _sole_writer(folder):
            return compile_unlocked(signature)

    dispatcher.compile = compile_locked
