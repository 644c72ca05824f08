"""Import's speed, from a PSV file to a run's shards."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.bench.games import dense_games
from kifumill.bench.timing import stopwatch
from kifumill.data.imports.job import Importer, find_sources
from kifumill.data.output import write_joined
from kifumill_core.formats.teacher.compiling import compile_kernels
from kifumill_core.formats.teacher.positions import PSV, write_psv
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError


class ImportSpeed(NamedTuple):
    """Of one whole import: recognising the file, checking, encoding, and flushing to the disk."""

    positions_per_second: float
    """By the wall clock."""
    positions_per_cpu_second: float
    positions: int


def bench_import(positions: int, file: Path | None = None) -> ImportSpeed:
    """Import `file` into a temporary run, or without one a made-up PSV file of so many records."""
    compile_kernels()
    with tempfile.TemporaryDirectory(prefix="kifumill-import-") as scratch:
        sources = find_sources([file or made_up_psv(Path(scratch, "in.psv"), positions)])
        importer = Importer(RunFolder.create(Path(scratch, "run")))
        elapsed = stopwatch()
        report = importer.add_files(sources)
        wall, cpu = elapsed()
    if report.refused or not report.positions:
        raise KifumillError(f"could not import {sources[0]}: name a sound file")
    return ImportSpeed(report.positions / wall, report.positions / cpu, report.positions)


def made_up_psv(path: Path, count: int) -> Path:
    """Positions of random games with random scores, shuffled, which compress worst."""
    packed = b"".join(write_psv(game, parse_sfen(game.start_sfen)) for game in dense_games())
    played, rng = np.frombuffer(packed, PSV), np.random.default_rng(0)

    def block(start: int) -> bytes:
        records = rng.permutation(played)[: count - start]
        records["score"] = rng.normal(0, 800, len(records))
        return records.tobytes()

    write_joined(path, map(block, range(0, count, len(played))))
    return path
