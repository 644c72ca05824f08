"""The score scale of a file on disk.

No teacher format stores its scale. But `relabel` leaves a mark for each file that it writes:

    DIR/NAME                      the file. NAME may lead through folders
    DIR/.relabel/NAME/mark.json   what it was made from, with the scale

This module knows only the fields that give the scale, which every version of the mark has. A mark
that `convert` or `shuffle` leaves has no others.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from kifumill_core.formats.packing.archives import content_extension, is_packed
from kifumill_core.formats.teacher.table import default_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored, write_stored

MARK_FORMAT = 1
STATE_FOLDER = ".relabel"

log = logging.getLogger(__name__)


class _Recipe(msgspec.Struct):
    score_scale: Annotated[float, msgspec.Meta(gt=0)]


class _Output(msgspec.Struct):
    size: int


class _Mark(msgspec.Struct):
    recipe: _Recipe
    output: _Output
    format: int = MARK_FORMAT


def scale_of(path: Path, given: float | None = None) -> float:
    """The scale at which to read a file: the user's, else its mark's, else its format's."""
    return given or marked_scale(path) or default_scale(content_extension(path))


def marked_scale(path: Path) -> float | None:
    """The scale that a mark gives to the file, or None. Raises `KifumillError` for a damaged mark.

    A mark holds for a file of the size that it names, and for a compressed file of that name. The
    file's time is not compared, because a plain `cp -r` of the folder changes it.
    """
    if content_extension(path) is None or not path.is_file():
        return None
    for place in _mark_places(path):
        remedy = "give the file's scale with --score-scale"
        if os.access(place, os.F_OK) and (mark := read_stored(place, _Mark, MARK_FORMAT, remedy)):
            if is_packed(path) or path.stat().st_size == mark.output.size:
                return mark.recipe.score_scale
            if mark.recipe.score_scale != default_scale(content_extension(path)):
                log.warning(
                    "%s is not the file that was marked under this name, so that one's scale "
                    "of %g is not used: give --score-scale if it still holds",
                    as_text(str(path)),
                    mark.recipe.score_scale,
                )
    return None


def require_own_mark(out: Path, source: Path) -> None:
    """Call it if `out` gets another scale than its `source` has.

    A mark also holds for a compressed file of its name, which would then be misread.
    """
    if is_packed(source) and source.with_suffix("").resolve() == out.resolve():
        raise KifumillError(
            f"{as_text(str(out))} would share its mark with {as_text(str(source))}, whose scores "
            "have another scale: choose another name for --out"
        )


def mark_path(folder: Path, name: str | os.PathLike[str]) -> Path:
    """Where the mark of `folder / name` lies, if the file was written with that folder as DIR."""
    return folder / STATE_FOLDER / name / "mark.json"


def set_scale(path: Path, scale: float | None) -> None:
    """Mark a new file with its scale. With None, remove the mark of an earlier file of its name."""
    place = mark_path(path.parent, path.name)
    if scale is not None:
        place.parent.mkdir(parents=True, exist_ok=True)
        write_stored(place, _Mark(_Recipe(scale), _Output(path.stat().st_size)))
        return
    place.unlink(missing_ok=True)
    with suppress(OSError):  # there is no such folder, or it holds a relabel's unfinished work
        place.parent.rmdir()


def _mark_places(path: Path) -> Iterator[Path]:
    """Where the file's mark could be, the nearest first. A link has its target's mark."""
    for name in dict.fromkeys((path.resolve(), path.parent.resolve() / path.name)):
        while is_packed(name):
            name = name.with_suffix("")
        for folder in name.parents:
            yield mark_path(folder, name.relative_to(folder))
