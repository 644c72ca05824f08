"""The score scale of each input, and the one that the output has and is marked with."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.data.positions.kinds import Kind
from kifumill.data.positions.request import Request
from kifumill.data.positions.sources import Source
from kifumill.data.stamps import shown
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.scores import CERTAIN
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.system.errors import KifumillError

log = logging.getLogger(__name__)


class Scales(NamedTuple):
    """How the scores of a job's sources become those of its output."""

    scale: float
    """The output's."""
    mark: float | None
    """What the output is to be marked with. None if its format's custom says enough."""
    factors: list[float]
    """By source: what its scores are multiplied by."""


def is_same_scale(first: float, second: float) -> bool:
    """756 and 756.09 are one scale."""
    return math.isclose(first, second, rel_tol=1e-3)


def rescaled(scores: NDArray[np.floating | np.integer], factor: float) -> NDArray[np.float32]:
    """Whole scores. A mate keeps its distance, nothing else becomes one, and NaN stays NaN."""
    numbers = scores.astype(np.float64)
    scaled = (numbers * factor).clip(1 - CERTAIN, CERTAIN - 1)
    return np.rint(np.where(np.abs(numbers) >= CERTAIN, numbers, scaled)).astype(np.float32)


def settle_scales(
    request: Request, sources: Sequence[Source], target: Kind, trusts_unmarked: bool = False
) -> Scales:
    """Refuses to copy scores of different scales into one file.

    With `trusts_unmarked`, files of the output's own format that have no mark may be at any scale.
    """
    copied = [1.0] * len(sources)
    scored = [source for source in sources if source.kind.has_labels]
    if not target.has_labels:
        if request.score_scale:
            raise KifumillError(f"{target.name} has no score: leave out --score-scale")
        return Scales(target.scale, None, copied)
    paths = dict.fromkeys(source.path for source in scored)
    marks = {path: request.input_scale or marked_scale(path) for path in paths}

    def scale_of(source: Source) -> float:
        return marks.get(source.path) or source.kind.scale

    if scale := request.score_scale:
        factors = [
            1.0 if is_same_scale(scale, own) else scale / own for own in map(scale_of, sources)
        ]
        for source, factor in zip(sources, factors, strict=True):
            if factor != 1:
                _require_own_mark(request.out, source.path)
        return Scales(scale, _mark(scale, target), factors)
    trusts_unmarked &= all(source.kind == target for source in scored) and any(marks.values())
    compared = [source for source in scored if marks[source.path] or not trusts_unmarked]
    scale = scale_of(compared[0]) if compared else target.scale
    for source in compared:
        if not is_same_scale(scale_of(source), scale):
            raise KifumillError(
                f"{compared[0].label} has scores at a scale of {scale:g}, and {source.label} at "
                f"{scale_of(source):g}: give --score-scale {target.scale:g} to bring them to one, "
                "or --input-scale if they have one already"
            )
    if len(compared) < len(scored) and not is_same_scale(scale, target.scale):
        _warn_of_unmarked(marks, scale, request.out)
        return Scales(target.scale, None, copied)
    return Scales(scale, scale if marks and all(marks.values()) else _mark(scale, target), copied)


def _require_own_mark(out: Path, rescaled_input: Path) -> None:
    """A mark also holds for a compressed file of its name, which would then be misread."""
    if is_packed(rescaled_input) and rescaled_input.with_suffix("").resolve() == out.resolve():
        raise KifumillError(
            f"{shown(out)} would share its mark with {shown(rescaled_input)}, whose scores have "
            "another scale: choose another name for --out"
        )


def _mark(scale: float, target: Kind) -> float | None:
    return None if is_same_scale(scale, target.scale) else scale


def _warn_of_unmarked(marks: dict[Path, float | None], scale: float, out: Path) -> None:
    marked, unmarked = (next(p for p in marks if bool(marks[p]) == has) for has in (True, False))
    log.warning(
        "%s has scores at a scale of %g, but the scale of %s is not known, so %s is marked "
        "with none: give --score-scale when you read it",
        *(shown(marked), scale, shown(unmarked), shown(out)),
    )
