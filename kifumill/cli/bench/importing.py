"""`kifumill bench import`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson

commands = typer.Typer()


@commands.command("import")
def import_(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="Any that import takes. Default: a made-up PSV."),
    ] = None,
    positions: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="In the made-up file.")
    ] = 1_000_000,
    as_json: AsJson = False,
) -> None:
    """Positions a second that import checks and stores, into a temporary run."""
    from kifumill.bench.importing import bench_import

    speed = bench_import(positions, file)
    text = f"{speed.positions_per_second:,.0f} positions/s on one core, of {speed.positions:,}"
    print(json.dumps(speed._asdict()) if as_json else text)
