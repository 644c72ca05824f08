"""What `relabel` and `Engine` give to `compile_ahead`."""

import tempfile
from pathlib import Path
from typing import Any

from generator.evaluators.compiling import evaluator_parts
from generator.evaluators.ensemble import Ensemble
from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from kifumill.data.relabel.recipe import Recipe
from kifumill_core.config import Config
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.formats.teacher.table import POSITION_FORMATS
from kifumill_core.run.compilers import Part
from kifumill_core.shogi.compiling import use_moves


def relabel_parts(simulations: int, gpu: int) -> list[Part]:
    if simulations:
        return [use_relabelling_by_search, *search_parts(gpu)]
    return [use_relabelling, *evaluator_parts(gpu)]


def job_parts(recipe: Recipe, gpu: int) -> list[Part]:
    """All that a `relabel` by this recipe needs."""
    parts = relabel_parts(recipe.simulations, gpu)
    if recipe.engine is not None:
        parts = [use_relabelling, use_moves]
    return [*parts, use_leaves_and_children] if recipe.leaves or recipe.expand else parts


def use_relabelling() -> None:
    _relabel_one_move(sample_files())


def use_relabelling_by_search() -> None:
    _relabel_one_move(sample_files(), simulations=1)


def use_leaves_and_children() -> None:
    samples = {name: data for name, data in sample_files().items() if name in POSITION_FORMATS}
    _relabel_one_move(samples, leaves="replace", expand=0.01)


def _relabel_one_move(samples: dict[str, bytes], **options: Any) -> None:
    from kifumill.data.relabel.job import Relabel, relabel_with  # which imports this module

    with tempfile.TemporaryDirectory() as scratch:
        for extension, data in samples.items():
            Path(scratch, extension[1:] + extension).write_bytes(data)
        files = list(Path(scratch).iterdir())
        job = Relabel(files, Path(scratch, "out"), Config(), as_hcpe3=True, **options)
        relabel_with(job, Ensemble([StandIn()]))
