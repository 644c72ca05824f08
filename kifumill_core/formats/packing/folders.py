"""Finding a user's files of games and positions."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from kifumill_core.formats.packing.archives import HIDDEN, content_extension, is_hidden
from kifumill_core.system.errors import KifumillError, brief
from kifumill_core.system.text import printable

_KINDS_NAMED = 12


def files_under(
    folder: Path, extensions: Collection[str], passed_over: Counter[str] | None = None
) -> list[Path]:
    """The files at any depth that are of these kinds, compressed or not, and the archives.

    They come in order. The other files are counted in `passed_over`, by `describe_kinds`'s keys.
    """
    found, others = [], Counter[str]()
    for path in sorted(_walk(folder, others)):
        kind = HIDDEN if is_hidden(str(path.relative_to(folder))) else content_extension(path)
        if kind is None or kind in extensions:
            found.append(path)
        else:
            others[kind] += 1
    if not found:
        only = f", only {describe_kinds(others)}" if others else ""
        raise KifumillError(
            f"{folder} holds no {', '.join(extensions)} file{only}: name another folder"
        )
    if passed_over is not None:
        passed_over.update(others)
    return found


def describe_kinds(counts: Counter[str]) -> str:
    """Such as "3 .txt, 1 hidden", from counts of files by extension. The commonest come first."""
    named = sorted(counts.items(), key=lambda kind: (-kind[1], kind[0]))[:_KINDS_NAMED]
    parts = [
        f"{count:,} {printable(brief(kind, 20)) or 'with no extension'}" for kind, count in named
    ]
    if rest := counts.total() - sum(count for _, count in named):
        parts.append(f"{rest:,} of other kinds")
    return ", ".join(parts)


def _walk(folder: Path, others: Counter[str]) -> list[Path]:
    """A link to a folder is not followed, as it may lead round in a circle."""
    files = []
    for parent, folders, names in os.walk(
        folder, onerror=lambda _: others.update(["locked folder"])
    ):
        files += [Path(parent, name) for name in names]
        others.update("link to a folder" for name in folders if Path(parent, name).is_symlink())
    return files
