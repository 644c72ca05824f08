"""`kifumill bench ingest`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson

commands = typer.Typer()


@commands.command()
def ingest(
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="Time to measure for.")] = 5.0,
    games_from: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Send this run's latest games, not random ones."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Positions that the collector receives, replays, stores and acknowledges in a second."""
    from kifumill.bench.games import dense_games, latest_games
    from kifumill.bench.ingest import measure_ingest

    result = measure_ingest(latest_games(games_from) if games_from else dense_games(), seconds)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(
            f"{result.positions_per_second:,.0f} positions/s on one core, "
            f"{result.bytes_per_position:.0f} bytes and "
            f"{result.policy_moves_per_position:.0f} policy moves a position"
        )
