"""The score scale of each input, and the one that the output has and is marked with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kifumill.data.positions.kinds import Kind
from kifumill.data.positions.request import Request
from kifumill.data.positions.sources import Source
from kifumill_core.formats.teacher.scale_marks import marked_scale, require_own_mark
from kifumill_core.system.errors import KifumillError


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


def settle_scales(request: Request, sources: Sequence[Source], target: Kind) -> Scales:
    """Refuses to copy scores of different scales into one file."""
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
                require_own_mark(request.out, source.path)
        return Scales(scale, _mark(scale, target), factors)
    scale = scale_of(scored[0]) if scored else target.scale
    for source in scored:
        if not is_same_scale(scale_of(source), scale):
            raise KifumillError(
                f"{scored[0].label} has scores at a scale of {scale:g}, and {source.label} at "
                f"{scale_of(source):g}: give --score-scale {target.scale:g} to bring them to one, "
                "or --input-scale if they have one already"
            )
    return Scales(scale, scale if marks and all(marks.values()) else _mark(scale, target), copied)


def _mark(scale: float, target: Kind) -> float | None:
    return None if is_same_scale(scale, target.scale) else scale
