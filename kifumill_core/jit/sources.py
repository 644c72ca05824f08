"""A hash of the source that a module's compiled code may depend on."""

import ast
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("kifumill", "kifumill_core", "generator", "trainer")
"""Installed from a wheel, they share their root with every other package."""
_DEFINITION = re.compile(rb"\n\n(?:@|def |class )")

_Imports = dict[Path, tuple[bytes, list[Path]]]
_read: _Imports = {}


def source_digest(path: Path, root: Path = _ROOT, read: _Imports = _read) -> str:
    """A hash of a module and of what it imports, directly or not, from our packages in `root`.

    `read` remembers each file as it was first seen, which is how this process imported it.
    """
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        if (current := waiting.pop()) not in sources:
            if current not in read:
                source = current.read_bytes()
                read[current] = source, _imported_files(source, current, root)
            sources[current], imported = read[current]
            waiting += imported
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


def _imported_files(source: bytes, path: Path, root: Path) -> list[Path]:
    """Our modules and packages that the module at `path` names in any import."""
    modules: list[Path] = []
    for statement in _statements(_parse_imports(source)):
        if isinstance(statement, ast.Import):
            for parts in (alias.name.split(".") for alias in statement.names):
                if parts[0] in _PACKAGES:  # `import a.b` also binds `a`
                    modules += (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
        elif isinstance(statement, ast.ImportFrom):
            parts = (statement.module or "").split(".")
            if statement.level or parts[0] in _PACKAGES:
                package = path.parents[statement.level - 1] if statement.level else root
                modules.append(module := package.joinpath(*parts))
                if module.is_dir():
                    modules += (module / alias.name for alias in statement.names)
    files = (file for name in modules for file in (name.with_suffix(".py"), name / "__init__.py"))
    return [file for file in files if file.is_file()]


def _parse_imports(source: bytes) -> ast.AST:
    """Every start pays for this, so it stops at the first definition after the last import."""
    if rest := _DEFINITION.search(source, max(0, source.rfind(b"import"))):
        with suppress(SyntaxError):  # what looked like a definition was in a string
            return ast.parse(source[: rest.start()])
    return ast.parse(source)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Every statement, at any depth. Expressions hold no import, and are most of a tree."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)
