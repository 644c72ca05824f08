"""`kifumill bench shuffle`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson
from kifumill.cli.shuffle import MemoryMb, Unique

commands = typer.Typer()


@commands.command()
def shuffle(
    unique: Unique = False,
    memory_mb: MemoryMb = 32,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="A folder on the disk to try. Default: $TMPDIR."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Records a second in a shuffle of a PSV file ten times the size of the memory allowed."""
    from kifumill.bench.shuffle import bench_shuffle

    result = bench_shuffle(memory_mb, unique, folder)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(
            f"{result.records_per_second:,.0f} records/s on one core, file to file: "
            f"{result.records:,} records, of which {result.written:,} were written"
        )
