"""A conversion's speed, from an hcpe file to a PSV file."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.bench.games import dense_games
from kifumill.bench.timing import stopwatch
from kifumill.data.convert.job import compile_kernels, convert
from kifumill.data.output import write_joined
from kifumill.data.positions.request import Request
from kifumill_core.formats.teacher.positions import HCPE, write_hcpe
from kifumill_core.shogi.sfen import parse_sfen


class ConversionSpeed(NamedTuple):
    """Of one whole conversion: checking by the rules, converting, and flushing to the disk."""

    positions_per_second: float
    """By the wall clock."""
    positions_per_cpu_second: float
    positions: int


def bench_convert(
    positions: int, file: Path | None, extension: str, folder: Path | None = None
) -> ConversionSpeed:
    """Convert `file`, or a made-up hcpe file of so many records, in a folder under `folder`."""
    compile_kernels()
    with tempfile.TemporaryDirectory(prefix="kifumill-convert-", dir=folder) as scratch:
        source = file or _made_up_hcpe(Path(scratch, "in.hcpe"), positions)
        elapsed = stopwatch()
        written = convert(Request([source], Path(scratch, f"out.{extension.lstrip('.')}"))).written
        wall, cpu = elapsed()
    return ConversionSpeed(written / wall, written / cpu, written)


def _made_up_hcpe(path: Path, count: int) -> Path:
    """Positions of random games, shuffled, so that none is like the one before."""
    packed = b"".join(write_hcpe(game, parse_sfen(game.start_sfen)) for game in dense_games())
    played, rng = np.frombuffer(packed, HCPE), np.random.default_rng(0)
    starts = range(0, count, len(played))
    write_joined(path, (rng.permutation(played)[: count - start].tobytes() for start in starts))
    return path
