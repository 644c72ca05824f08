"""Teacher files, each at the score scale that best foretells its own results.

A fit depends on the file's bytes alone, so every rank and every start finds the same.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kifumill_core.formats.scale_fit import LEAST_POSITIONS, ScoreTable
from kifumill_core.formats.scores import SCALE, to_scores
from kifumill_core.replay.teacher_files import TeacherFile, open_teacher_files
from kifumill_core.system.text import as_text

_FIT_BLOCKS = 8192
"""The most that a fit reads, spread evenly: 524,288 records of hcpe or PSV."""
_BLOCKS_AT_ONCE = 1024
_LARGEST_SCALE = 10_000
"""Scores that need a larger one say next to nothing about the results."""

log = logging.getLogger(__name__)


def open_at_fitted_scales(paths: Sequence[Path], announce: bool) -> list[TeacherFile]:
    """As `open_teacher_files`. A file that cannot be fitted keeps its own scale."""
    files = []
    for path in paths:
        scale = fitted_scale(path)
        if announce:
            _announce(as_text(str(path)), scale)
        files += open_teacher_files([path], scale)
    return files


def fitted_scale(path: Path) -> float | None:
    """One for all the members of an archive. None if the scores and results give no fit."""
    files, table = open_teacher_files([path], SCALE), ScoreTable()
    share = min(1, _FIT_BLOCKS / sum(file.blocks for file in files))
    for file in files:
        count = max(1, round(share * file.blocks))
        blocks = np.arange(count) * file.blocks // count
        for start in range(0, count, _BLOCKS_AT_ONCE):
            samples = file.read(blocks[start : start + _BLOCKS_AT_ONCE])
            values = samples.search_values
            table.add(np.where(np.isnan(values), np.nan, to_scores(values)), samples.results)
    scale = table.fit()
    return round(scale, 1) if scale and scale <= _LARGEST_SCALE else None


def _announce(name: str, scale: float | None) -> None:
    if scale:
        log.info("%s: its results fit a score scale of %g", name, scale)
    else:
        log.warning(
            "%s keeps its own score scale, as none can be fitted: that takes %s positions with a "
            "score and a result, in which higher scores win more often but not always",
            *(name, f"{LEAST_POSITIONS:,}"),
        )
