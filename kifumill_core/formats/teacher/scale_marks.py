"""The score scale of a file on disk.

No teacher format stores its scale. But `relabel` leaves a mark for each file that it writes:

    DIR/NAME                      the file. NAME may lead through folders
    DIR/.relabel/NAME/mark.json   what it was made from, with the scale

This module reads only the fields that give the scale, which every version of the mark has.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from kifumill_core.formats.packing.archives import content_extension, is_packed
from kifumill_core.formats.scores import default_scale
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored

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
                    "%s is not the file that was relabelled under this name, so that one's scale "
                    "of %g is not used: give --score-scale if it still holds",
                    as_text(str(path)),
                    mark.recipe.score_scale,
                )
    return None


def _mark_places(path: Path) -> Iterator[Path]:
    """Where the file's mark could be, the nearest first. A link has its target's mark."""
    for name in dict.fromkeys((path.resolve(), path.parent.resolve() / path.name)):
        while is_packed(name):
            name = name.with_suffix("")
        for folder in name.parents:
            yield folder / STATE_FOLDER / name.relative_to(folder) / "mark.json"
