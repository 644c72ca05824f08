"""The scale of each output's scores, and that of the old scores which `--blend` mixes in."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from kifumill.data.relabel.outputs import Output, read_mark
from kifumill.data.stamps import shown
from kifumill_core.formats.scores import SCALE, default_scale
from kifumill_core.formats.teacher.scale_marks import STATE_FOLDER, marked_scale

log = logging.getLogger(__name__)


def with_scales(outputs: Sequence[Output], given: float | None) -> list[Output]:
    """`outputs` have the scale that the user gave, or else `SCALE`, for old and new scores alike.

    That was once the rule for every format. A job or a folder that was begun by it keeps it, so
    that no set has two scales.
    """
    scaled = [_with_scale(output, given) for output in outputs]
    changed = [old for old, new in zip(outputs, scaled, strict=True) if old != new]
    rescaled = any(old.recipe.score_scale != _output_scale(old, given) for old in changed)
    if any(map(_is_begun, changed)) or (rescaled and _has_others_at_old_default(outputs)):
        if rescaled:
            log.warning(
                "%s was begun at a scale of %.2f, and keeps it: --score-scale %g makes it anew",
                *(shown(outputs[0].folder), SCALE, default_scale(".psv")),
            )
        return list(outputs)
    return scaled


def _output_scale(output: Output, given: float | None) -> float:
    return given or default_scale(output.path.suffix.lower())


def _with_scale(output: Output, given: float | None) -> Output:
    scale = old = _output_scale(output, given)
    if output.recipe.blend != 1:
        old = marked_scale(output.source) or given or default_scale(output.extension)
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
