"""Which games an export takes, and where the last export of the same games ended."""

import hashlib
import re
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import Cursor, Seal
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored, write_stored

BOOKMARK_FORMAT = 1
_NO_LAST = 2**31


class Selection(msgspec.Struct, frozen=True):
    """The filters of an export. The default takes every game."""

    generations: tuple[int, int] | None = None
    """The first and the last. A game belongs to the newest model that played in it."""
    workers: tuple[str, ...] = ()
    """Names or shell patterns. Empty takes all."""

    def takes(self, game: Game) -> bool:
        """Whether the game passes both filters."""
        if self.generations is not None:
            first, last = self.generations
            if not first <= game.models.max(initial=NO_MODEL) <= last:
                return False
        return not self.workers or any(
            game.worker == name or fnmatchcase(game.worker, name) for name in self.workers
        )


def parse_generations(text: str) -> tuple[int, int]:
    """One generation, or a range that includes both its ends, either of which may be open."""
    if match := re.fullmatch(r"(\d{1,9})?(?:(:|-|\.\.)(\d{1,9})?)?", text.strip()):
        low, is_range, high = match.groups()
        first = int(low or 0)
        last = int(high or _NO_LAST) if is_range else first
        if (low or high) and first <= last:
            return first, last
    raise KifumillError(f"--generation {text!r} is no range: write one like 7, 3:9, 3: or :9")


class Bookmark(msgspec.Struct):
    """Where an export ended, as it is stored in RUN/exports."""

    format: int
    extension: str
    selection: Selection
    cursor: Cursor
    seal: Seal | None = None
    """Of the last batch that was read, to tell whether the cursor still holds."""
    by_new: bool = True
    """Whether `--new` set it, so that a plain export must not move it. Old files lack this."""


def bookmark_path(run: RunFolder, extension: str, selection: Selection) -> Path:
    """Each format and each choice of games keeps its own place."""
    digest = hashlib.sha256(msgspec.json.encode(selection)).hexdigest()[:12]
    return run.path / "exports" / f"{extension.lstrip('.')}-{digest}.json"


def read_bookmark(path: Path) -> Bookmark | None:
    """None if there has been no such export."""
    return read_stored(path, Bookmark, BOOKMARK_FORMAT, "delete it, and --new takes all games")


def write_bookmark(
    path: Path,
    extension: str,
    selection: Selection,
    cursor: Cursor,
    seal: Seal | None = None,
    by_new: bool = True,
) -> None:
    """`path` is that of `bookmark_path`, and the rest are a `Bookmark`'s fields."""
    bookmark = Bookmark(BOOKMARK_FORMAT, extension, selection, cursor, seal, by_new)
    path.parent.mkdir(exist_ok=True)
    write_stored(path, bookmark)
