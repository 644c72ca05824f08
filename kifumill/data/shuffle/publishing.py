"""Giving a shuffle's files their names, in place of an earlier shuffle's and of no one else's.

The user names `train.psv`, but the shuffle itself names `train-000.psv` and so on, and
`train-validation.psv`. So it lists those in `.train.psv.pieces`, and replaces or removes only the
ones that are listed and unchanged.
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from kifumill.data.positions.work_folder import WorkFolder
from kifumill.data.shuffle.options import VALIDATION
from kifumill.data.stamps import Stamp, shown
from kifumill_core.formats.teacher.scale_marks import set_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder
from kifumill_core.system.versioned_json import read_stored, write_stored

PIECES_FORMAT = 1


class PieceList(msgspec.Struct):
    """The pieces that a shuffle made, and what of."""

    format: int
    sources: list[bytes]
    """Paths from the output's folder, with links followed."""
    pieces: list[tuple[str, Stamp]]
    """What each one's name adds to the output's. During a change, old and new are both here."""


class Publisher:
    """For the files `names`, which are `out` itself or its pieces, and any validation file."""

    def __init__(
        self, out: Path, names: Sequence[Path], files: Sequence[Path], without: Sequence[Path]
    ) -> None:
        self._out, self._names, self._is_split = out, names, out not in names
        self._list_path = out.with_name(f".{out.name}.pieces")
        home = out.parent.resolve()
        self._read = {path.resolve() for path in (*files, *without)}
        self._sources = [os.fsencode(os.path.relpath(path.resolve(), home)) for path in files]
        tag = rf"(\d{{3,4}}|{VALIDATION})"
        self._pattern = re.compile(f"{re.escape(out.stem)}-{tag}{re.escape(out.suffix)}")

    def old_pieces(self, published: Collection[Path] = ()) -> list[Path]:
        """The pieces that are to go. Refuses if others would be lost or be taken for new ones.

        `published` are the files that this very shuffle named before it was killed.
        """
        listed = read_stored(self._list_path, PieceList, PIECES_FORMAT)
        made = set(listed.pieces) if listed else set()
        found = [path for path in self._pieces_there() if path not in published]
        old = [path for path in found if path.is_file() and self._entry(path) in made]
        is_same_source = listed is None or set(listed.sources) <= set(self._sources)
        names, ours = set(self._names), set(old)
        in_the_way = [path for path in found if path in names or self._seems_a_piece(path, ours)]
        if others := [path for path in in_the_way if path not in ours]:
            raise self._refusal(others, "not known to be an earlier shuffle's unchanged work")
        if in_the_way and not is_same_source:
            raise self._refusal(in_the_way, "from a shuffle of other inputs")
        return old if is_same_source else []

    def _seems_a_piece(self, path: Path, ours: Collection[Path]) -> bool:
        """A name such as `train-2024.psv` is no piece, unless a shuffle made it."""
        tag = self._tag(path)
        return self._is_split and tag != VALIDATION and (path in ours or int(tag) < 1000)

    def publish(self, folder: WorkFolder, scale: float | None) -> None:
        """Name the folder's whole pieces. A kill may come at any point, and this be done again."""
        drafts = {name: folder.piece(number) for number, name in enumerate(self._names)}
        published = {name for name, draft in drafts.items() if not draft.exists()}
        for name in published:
            if not name.exists():
                folder.remove()
                raise KifumillError(
                    f"{shown(name)} was removed before the shuffle ended: run it again"
                )
        old = self.old_pieces(published)
        new = [
            (self._tag(name), Stamp.of(name if name in published else draft))
            for name, draft in drafts.items()
            if name != self._out
        ]
        if new:
            self._list([*map(self._entry, old), *new])
        for path in old:  # first, so that old and new pieces are never there together
            path.unlink()
            set_scale(path, None)
        for name, draft in drafts.items():
            if name not in published:
                draft.replace(name)
            set_scale(name, scale)
        sync_folder(self._out.parent)
        if old and new:
            self._list(new)

    def _pieces_there(self) -> list[Path]:
        """An input is not one of them, whatever its name."""
        paths = (path for path in self._out.parent.iterdir() if self._pattern.fullmatch(path.name))
        return sorted(path for path in paths if path.resolve() not in self._read)

    def _tag(self, path: Path) -> str:
        return path.stem.rpartition("-")[2]

    def _entry(self, path: Path) -> tuple[str, Stamp]:
        return self._tag(path), Stamp.of(path)

    def _list(self, pieces: list[tuple[str, Stamp]]) -> None:
        write_stored(self._list_path, PieceList(PIECES_FORMAT, self._sources, pieces))

    def _refusal(self, paths: Sequence[Path], cause: str) -> KifumillError:
        first, last = shown(paths[0]), shown(paths[-1].name)
        what = f"{len(paths):,} files from {first} to {last} are" if paths[1:] else f"{first} is"
        return KifumillError(
            f"{what} named like this shuffle's output, but {cause}: choose another name for --out, "
            f"or move {'them' if paths[1:] else 'it'} away"
        )
