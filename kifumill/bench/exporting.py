"""Export's speed, from a run of imported single positions to a file."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from kifumill.bench.importing import made_up_psv
from kifumill.bench.timing import stopwatch
from kifumill.data.exports.job import export_games
from kifumill.data.imports.job import Importer, find_sources
from kifumill_core.run.folder import RunFolder

_WARM_UP_POSITIONS = 16


class ExportSpeed(NamedTuple):
    """Of one whole export: reading the shards, encoding, and flushing to the disk."""

    positions_per_second: float
    """By the wall clock."""
    positions_per_cpu_second: float
    positions: int


def bench_export(positions: int, extension: str) -> ExportSpeed:
    """Import a made-up PSV file of so many records into a temporary run, and time its export."""
    with tempfile.TemporaryDirectory(prefix="kifumill-export-") as scratch:
        small = _imported_run(Path(scratch, "small"), _WARM_UP_POSITIONS)
        export_games(small, small.path / f"out{extension}")  # loads the kernels
        run = _imported_run(Path(scratch, "large"), positions)
        elapsed = stopwatch()
        written = export_games(run, run.path / f"out{extension}").positions
        wall, cpu = elapsed()
    return ExportSpeed(written / wall, written / cpu, written)


def _imported_run(folder: Path, positions: int) -> RunFolder:
    run = RunFolder.create(folder)
    Importer(run).add_files(find_sources([made_up_psv(folder.with_suffix(".psv"), positions)]))
    return run
