"""Which folders hold the cache.

Whoever can write to one can run code as its readers. So a folder is used only if the user named it
in $KIFUMILL_CACHE, or if it belongs to the user or to root and not everyone may write to it.
"""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_folders: list[Path] = []

log = logging.getLogger(__name__)


def cache_root() -> Path:
    """The first writable of $KIFUMILL_CACHE, the user's cache and a private temporary folder."""
    return cache_folders()[-1]


def cache_folders() -> list[Path]:
    """Where to look for kernels: the read-only folders that come before `cache_root`, then that."""
    if not _folders:
        use_cache_folders(_find_folders())
    return _folders


def use_cache_folders(folders: list[Path]) -> None:
    """For a child that must share its parent's, even where those were made for the parent alone."""
    _folders[:] = folders


def _find_folders() -> list[Path]:
    named = [Path(name).absolute()] if (name := os.environ.get("KIFUMILL_CACHE")) else []
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    temporary = Path(tempfile.gettempdir(), f"kifumill-{os.getuid()}")
    found = []
    for folder in (*named, Path(user_cache, "kifumill").absolute(), temporary):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (os.access(folder, os.X_OK) and folder.is_dir()):
            if folder in named:
                log.warning("cannot open KIFUMILL_CACHE=%s: check its path and permissions", folder)
        elif folder in named or _is_trusted(folder):
            found.append(folder)
            with suppress(OSError), tempfile.TemporaryFile(dir=folder):
                return found
        else:
            log.warning(
                "not using the cache in %s, which another user can change: "
                "make it yours alone, or name it in KIFUMILL_CACHE",
                folder,
            )
    return [*found, Path(tempfile.mkdtemp(prefix="kifumill-"))]


def _is_trusted(folder: Path) -> bool:
    """A link's owner counts too, since that user can point it elsewhere."""
    link, target = folder.lstat(), folder.stat()
    is_ours = {link.st_uid, target.st_uid} <= {os.getuid(), 0}
    return is_ours and not target.st_mode & stat.S_IWOTH
