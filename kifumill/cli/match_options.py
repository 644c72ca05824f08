"""Options that `arena` and `tournament` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

GAMES = 100
SIDES = (
    "An ONNX file, a run folder, random, usi:COMMAND, fairy-skill-minus20, fairy-skill0, "
    "fairy-300, fairy-1000, gps-1, gps-2 or gps-3."
)


def number(description: str, least: int = 1, most: int | None = None) -> Any:
    """An option that takes a whole number."""
    return typer.Option(metavar="N", min=least, max=most, help=description)


Simulations = Annotated[int | None, number("Short for --set search.simulations=N.")]
MatchOpenings = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="SFEN or USI lines, HCP, hcpe, PSV, a .db or .ybb book, CSA or KIF."
    ),
]
RandomPlies = Annotated[
    int | None, number("Random moves that end each opening. Default: 4, or 0 with a file.", 0, 2048)
]
Seed = Annotated[int | None, number("The same seed gives the same openings.", 0)]
EngineProcesses = Annotated[int, number("Copies of each engine that run at once.")]
MoveSeconds = Annotated[
    int, number("An engine that takes longer over a move has hung.", most=10**6)
]
