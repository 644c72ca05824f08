"""Carrying the score scale of relabelled inputs along to a shuffle's output.

The output gets a mark where `relabel` would leave one, with only the fields that give the scale.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kifumill.data.stamps import Stamp, shown
from kifumill_core.formats.scores import default_scale
from kifumill_core.formats.teacher.scale_marks import MARK_FORMAT, STATE_FOLDER, marked_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import write_stored

_SAME_SCALE = 1e-3
"""As a share, so that 756 and 756.09 are one scale."""

log = logging.getLogger(__name__)


class _Recipe(msgspec.Struct):
    score_scale: float


class _ScaleMark(msgspec.Struct):
    format: int
    recipe: _Recipe
    output: Stamp


def common_scale(files: Sequence[Path], out: Path) -> float | None:
    """The scale that the files' marks give, or None. Refuses marks that differ."""
    scales = {path: marked_scale(path) for path in files}
    marked = {path: scale for path, scale in scales.items() if scale}
    if not marked:
        return None
    first, scale = next(iter(marked.items()))
    for path, other in marked.items():
        if not math.isclose(other, scale, rel_tol=_SAME_SCALE):
            raise KifumillError(
                f"{shown(first)} has scores at a scale of {scale:g}, and {shown(path)} at "
                f"{other:g}: relabel them with one --score-scale, or shuffle them apart"
            )
    if len(marked) == len(scales):
        return scale
    if not math.isclose(scale, default_scale(out.suffix.lower()), rel_tol=_SAME_SCALE):
        log.warning(
            "%s has scores at a scale of %g, but the scale of %s is not known, so %s is marked "
            "with none: give --score-scale when you read it",
            *(shown(first), scale, shown(min(scales.keys() - marked.keys())), shown(out)),
        )
    return None


def leave_scale(path: Path, scale: float | None) -> None:
    """Mark a new file, in place of any mark of an earlier file of its name."""
    if scale is None:
        forget_scale(path)
    else:
        _mark_path(path).parent.mkdir(parents=True, exist_ok=True)
        write_stored(_mark_path(path), _ScaleMark(MARK_FORMAT, _Recipe(scale), Stamp.of(path)))


def forget_scale(path: Path) -> None:
    _mark_path(path).unlink(missing_ok=True)
    with suppress(OSError):  # there is no such folder, or it holds a relabel's unfinished work
        _mark_path(path).parent.rmdir()


def _mark_path(path: Path) -> Path:
    return path.parent / STATE_FOLDER / path.name / "mark.json"
