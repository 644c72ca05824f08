"""What fills the kernel cache for reading and writing teacher files."""

import dataclasses
import io

import numpy as np

from kifumill_core.formats.imported import NO_SKIP
from kifumill_core.formats.teacher.table import LABELLED_FORMATS
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.sfen import parse_sfen


def sample_files() -> dict[str, bytes]:
    """By extension: a file of one move in each format with labels, or empty if none is written."""
    game = unsearched_game("0" * 32, START_SFEN, [move_from_usi("7g7f")])
    game, start = dataclasses.replace(game, full_search=np.ones(1, bool)), parse_sfen(START_SFEN)
    return {
        extension: known.writer(game, start, known.scale) if known.writer else b""
        for extension, known in LABELLED_FORMATS.items()
    }


def compile_kernels() -> None:
    for extension, data in sample_files().items():
        known = LABELLED_FORMATS[extension]
        list(known.read(io.BytesIO(data), known.scale, NO_SKIP))
