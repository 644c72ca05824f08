"""`kifumill shuffle`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals

commands = typer.Typer()

MemoryMb = Annotated[int, typer.Option(metavar="N", min=1, max=1 << 24, help="Memory to use.")]
Unique = Annotated[bool, typer.Option("--unique", help="Keep each position's first record only.")]

_REASONS = {
    "damaged": "damaged",
    "beyond_score": "beyond --max-score",
    "in_check": "in check",
    "captures": "captures",
    "excluded": "in a --without file",
    "duplicates": "duplicates",
}


@commands.command()
def shuffle(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="PSV, hcpe or HCP files of one format.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The result, in the same format.")],
    unique: Unique = False,
    without: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Leave out this file's positions. May be repeated."),
    ] = None,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Leave out positions whose mover is in check.")
    ] = False,
    skip_captures: Annotated[
        bool, typer.Option("--skip-captures", help="Leave out records whose move is a capture.")
    ] = False,
    max_score: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=1 << 31, help="Leave out scores outside -N to N."),
    ] = None,
    split: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="Write N files of equal size."),
    ] = None,
    memory_mb: MemoryMb = 1024,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=2**63 - 1, help="The same seed gives the same order."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Shuffle and filter teacher files of any size. The same command goes on after a kill."""
    exit_on_signals(INTERRUPTED)
    from kifumill.data.shuffle.job import Shuffle, shuffle
    from kifumill_core.formats.teacher.records import is_too_damaged
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar
    from kifumill_core.system.text import as_text

    start_logging()
    job = Shuffle(
        *(files, out, unique, without or (), skip_checks, skip_captures),
        *(max_score, split, memory_mb, seed),
    )
    result = shuffle(job, progress_bar)
    counts, (first, *others) = result._asdict(), job.pieces()
    if as_json:
        print(json.dumps(counts))
    else:
        where = as_text(f"{first} to {others[-1].name}" if others else str(first))
        print(f"Wrote {result.written:,} of {result.read:,} records: {where} (seed {result.seed}).")
        for reason, words in _REASONS.items():
            if counts[reason]:
                print(f"Left out {counts[reason]:,}: {words}.")
    if is_too_damaged(result.damaged, result.read):
        raise typer.Exit(1)
