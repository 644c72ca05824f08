"""The options and the summary that `convert` and `shuffle` share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kifumill_core.system.text import as_text

if TYPE_CHECKING:
    from kifumill.data.positions.outcome import Outcome


def _number(description: str) -> Any:
    return typer.Option(metavar="N", min=0, max=1 << 31, help=description)


Unique = Annotated[bool, typer.Option("--unique", help="Keep each position's first record only.")]
Without = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Leave out this file's positions. May be repeated."),
]
SkipChecks = Annotated[
    bool, typer.Option("--skip-checks", help="Leave out positions whose mover is in check.")
]
SkipCaptures = Annotated[
    bool, typer.Option("--skip-captures", help="Leave out records whose move is a capture.")
]
MaxScore = Annotated[int | None, _number("Leave out scores outside -N to N.")]
MinPly = Annotated[int | None, _number("Leave out move numbers below N. A game begins at 1.")]
MaxPly = Annotated[int | None, _number("Leave out move numbers above N.")]
OnlyEnteringKing = Annotated[
    bool,
    typer.Option(
        "--only-entering-king", help="Keep only positions with a king in its far three ranks."
    ),
]
OutputScale = Annotated[
    float | None,
    typer.Option(
        "--score-scale",
        metavar="N",
        help="Convert the scores, so that s means a chance to win of 1 / (1 + exp(-s / N))."
        " Default: copy them.",
    ),
]
InputScale = Annotated[
    float | None,
    typer.Option(
        metavar="N",
        help="The scale of the inputs' scores. Default: a marked file's own, 600 for PSV, .bin and"
        " .pack, and otherwise dlshogi's 756.09.",
    ),
]
MemoryMb = Annotated[int, typer.Option(metavar="N", min=1, max=1 << 24, help="Memory to use.")]


def report(outcome: "Outcome", where: str, as_json: bool, is_marked: bool = True) -> None:
    """Print what became of the positions, and fail if too many were damaged."""
    if as_json:
        print(json.dumps(outcome.as_json()))
    else:
        print(f"Wrote {outcome.written:,} of {outcome.read:,} positions: {as_text(where)}.")
        for remark in outcome.remarks(is_marked):
            print(remark)
    if outcome.has_failed:
        raise typer.Exit(1)
