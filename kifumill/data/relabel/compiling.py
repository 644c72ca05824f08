"""What `relabel` and `Engine` give to `compile_ahead`."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from generator.evaluators.compiling import evaluator_parts
from generator.evaluators.ensemble import Ensemble
from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from kifumill_core.config import Config
from kifumill_core.formats.teacher.hcpe3 import write_hcpe3
from kifumill_core.formats.teacher.positions import write_hcpe
from kifumill_core.records.game import unsearched_game
from kifumill_core.run.compilers import Part
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.sfen import parse_sfen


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

    game = dataclasses.replace(
        unsearched_game("0" * 32, START_SFEN, [move_from_usi("7g7f")]), full_search=np.ones(1, bool)
    )
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "a.hcpe"), Path(scratch, "b.hcpe3")]
        for file, write in zip(files, (write_hcpe, write_hcpe3), strict=True):
            file.write_bytes(write(game, parse_sfen(START_SFEN)))
        job = Relabel(files, Path(scratch, "out"), Config(), simulations, True)
        relabel_with(job, Ensemble([StandIn()]))
