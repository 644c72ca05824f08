"""The arguments that several benchmarks share, and how they print a result."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

Seconds = Annotated[float, typer.Option(min=0.01, max=3600, help="Time to measure for.")]
SecondsFromZero = Annotated[float, typer.Option(min=0, max=3600, help="Time to measure for.")]
"""For a benchmark that does its work at least once, however short the time."""
SecondsEach = Annotated[float, typer.Option(min=0.01, max=3600, help="Time for each figure.")]
RunGames = Annotated[
    Path | None, typer.Option(metavar="RUN", help="Use this run's latest games, not random ones.")
]


def show(result: object, as_json: bool, text: str) -> None:
    """Print `text`, or with `as_json` the fields of `result`: a struct, named tuple or dict."""
    fields = result._asdict() if hasattr(result, "_asdict") else result
    print(msgspec.json.encode(fields, enc_hook=float).decode() if as_json else text)
