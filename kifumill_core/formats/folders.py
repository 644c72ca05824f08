"""Finding a user's files of games and positions."""

from collections.abc import Collection
from pathlib import Path

from kifumill_core.system.errors import KifumillError


def files_under(folder: Path, extensions: Collection[str]) -> list[Path]:
    """The files with these extensions in any case, at any depth, in order, bar hidden ones."""
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in extensions
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not found:
        raise KifumillError(f"{folder} holds no {', '.join(extensions)} file: name another folder")
    return found
