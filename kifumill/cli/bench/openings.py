"""`kifumill bench openings`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from kifumill.cli.options import AsJson

commands = typer.Typer()


@commands.command()
def openings(
    roots: Annotated[
        int, typer.Option(metavar="N", min=1, help="HCP roots in the large file, 32 bytes each.")
    ] = 50_000_000,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns for each file.")] = 5,
    order: Annotated[
        Literal["random", "once"], typer.Option(help="As selfplay.opening_order.")
    ] = "random",
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="A folder on the disk to try. Default: $TMPDIR."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time and memory for a first move from a huge file of start positions, against one root."""
    from kifumill.bench.openings import bench_openings

    result = bench_openings(roots, rounds, order, folder)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(
            f"a first move from one root takes {result.one_root_seconds:.2f} s and "
            f"{result.one_root_megabytes:.0f} MB. From {result.roots:,} roots: "
            f"{result.extra_seconds:+.2f} s and {result.extra_megabytes:+.1f} MB"
        )
