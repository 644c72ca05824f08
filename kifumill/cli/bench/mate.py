"""`kifumill bench mate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson

commands = typer.Typer()


@commands.command()
def mate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Positions. Default: some from random games."),
    ] = None,
    plies: Annotated[int, typer.Option(metavar="N", help="The longest mate to look for.")] = 31,
    nodes: Annotated[int, typer.Option(metavar="N", help="The most for each position.")] = 100_000,
    confirm: Annotated[bool, typer.Option(help="Play each mate against every defence.")] = True,
    as_json: AsJson = False,
) -> None:
    """The df-pn mate search: how many positions it solves, and how fast."""
    from kifumill.bench.mate import bench_mate, random_problems
    from kifumill_core.formats.books.openings import load_openings

    problems = [each for file in files or () for each in load_openings(file)] or random_problems()
    result = bench_mate(problems, plies, nodes, confirm)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        confirmed = f" ({result.confirmed:,} confirmed)" * confirm
        print(
            f"{result.positions:,} positions: {result.mates:,} mates{confirmed}, "
            f"{result.no_mate:,} with none, {result.out_of_nodes:,} out of nodes\n"
            f"{result.positions_per_second:,.0f} positions/s, {result.nodes:,} nodes "
            f"in {result.seconds:.2f} s"
        )
    if confirm and result.confirmed < result.mates:
        raise typer.Exit(1)
