"""The scale of each output's scores, and that of the old scores which are blended in or kept."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from kifumill.data.relabel.outputs import Output, read_mark
from kifumill.data.stamps import shown
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.scores import PSV_SCALE, SCALE
from kifumill_core.formats.teacher.scale_marks import (
    STATE_FOLDER,
    marked_scale,
    require_own_mark,
    scale_of,
)
from kifumill_core.formats.teacher.table import default_scale

log = logging.getLogger(__name__)


def with_scales(outputs: Sequence[Output], given: float | None) -> list[Output]:
    """Give each output's recipe the scales of its new and old scores.

    The recipes come in with one scale for both: the user's, or else `SCALE`. Release 0.2 used just
    that for every format. A job or a folder that it began keeps it, so that no set has two scales.
    """
    scaled = [_with_scale(output, given) for output in outputs]
    changed = [old for old, new in zip(outputs, scaled, strict=True) if old != new]
    rescaled = any(old.recipe.score_scale != (given or old.format.scale) for old in changed)
    if any(map(_is_begun, changed)) or (rescaled and _has_others_at_old_default(outputs)):
        if rescaled:
            log.warning(
                "%s was begun at a scale of %.2f, and keeps it: --score-scale %g makes it anew",
                *(shown(outputs[0].folder), SCALE, PSV_SCALE),
            )
        return list(outputs)
    for output in scaled:
        if is_packed(output.source) and output.recipe.score_scale != scale_of(output.source):
            require_own_mark(output.path, output.source)
    return scaled


def _with_scale(output: Output, given: float | None) -> Output:
    scale = old = given or output.format.scale
    if output.recipe.reads_old_scores:
        # An engine's scores are copied, so with one the given scale is the engine's alone.
        assumed = given if output.recipe.engine is None else None
        old = marked_scale(output.source) or assumed or output.source_format.scale
    recipe = replace(output.recipe, score_scale=scale, old_scale=None if old == scale else old)
    return replace(output, recipe=recipe)


def _is_begun(output: Output) -> bool:
    if output.work.exists():
        return True
    mark = read_mark(output.mark_path)
    return mark is not None and mark.recipe == output.recipe and output.path.exists()


def _has_others_at_old_default(outputs: Sequence[Output]) -> bool:
    """Whether the folder has PSV files at `SCALE` that this job does not make again."""
    folder, ours = outputs[0].folder, {output.mark_path for output in outputs}
    for path in (folder / STATE_FOLDER).rglob("mark.json"):
        file = folder / path.parent.relative_to(folder / STATE_FOLDER)
        if path not in ours and default_scale(file.suffix.lower()) != SCALE and file.exists():
            mark = read_mark(path)
            if mark and mark.recipe.score_scale == SCALE:
                return True
    return False
