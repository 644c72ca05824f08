"""What `relabel` and `Engine` give to `compile_ahead`."""

import tempfile
from pathlib import Path

from generator.evaluators.compiling import evaluator_parts
from generator.evaluators.ensemble import Ensemble
from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from kifumill_core.config import Config
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.run.compilers import Part


def relabel_parts(simulations: int, gpu: int) -> list[Part]:
    if simulations:
        return [use_relabelling_by_search, *search_parts(gpu)]
    return [use_relabelling, *evaluator_parts(gpu)]


def use_relabelling() -> None:
    _relabel_one_move(simulations=0)


def use_relabelling_by_search() -> None:
    _relabel_one_move(simulations=1)


def _relabel_one_move(simulations: int) -> None:
    from kifumill.data.relabel.job import Relabel, relabel_with  # which imports this module

    with tempfile.TemporaryDirectory() as scratch:
        for extension, data in sample_files().items():
            Path(scratch, extension[1:] + extension).write_bytes(data)
        files = list(Path(scratch).iterdir())
        job = Relabel(files, Path(scratch, "out"), Config(), simulations, True)
        relabel_with(job, Ensemble([StandIn()]))
