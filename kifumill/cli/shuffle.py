"""`kifumill shuffle`."""

from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli import filters
from kifumill.cli.options import AsJson
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals

commands = typer.Typer()

Average = Annotated[
    bool,
    typer.Option("--average", help="Merge a position's records, with their mean value and policy."),
]


@commands.command()
def shuffle(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="PSV, hcpe, hcpe3, HCP or .pack files, which may be compressed or in archives.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Ends in .psv, .bin, .hcpe, .hcpe3 or .hcp.")
    ],
    average: Average = False,
    validation: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Write this share of the games, such as 0.01, to NAME-validation.EXT instead."
            " It has no position in common with the rest.",
        ),
    ] = None,
    unique: filters.Unique = False,
    without: filters.Without = None,
    skip_checks: filters.SkipChecks = False,
    skip_captures: filters.SkipCaptures = False,
    max_score: filters.MaxScore = None,
    min_ply: filters.MinPly = None,
    max_ply: filters.MaxPly = None,
    only_entering_king: filters.OnlyEnteringKing = False,
    score_scale: filters.OutputScale = None,
    input_scale: filters.InputScale = None,
    split: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="Write N files of equal size."),
    ] = None,
    memory_mb: filters.MemoryMb = 1024,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=2**63 - 1, help="The same seed gives the same order."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Shuffle and filter teacher files of any size. The same command goes on after a kill."""
    exit_on_signals(INTERRUPTED)
    from kifumill.data.shuffle.job import Shuffle, shuffle
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    start_logging()
    job = Shuffle(
        files,
        out,
        unique=unique,
        without=without or (),
        skip_checks=skip_checks,
        skip_captures=skip_captures,
        max_score=max_score,
        min_ply=min_ply,
        max_ply=max_ply,
        only_entering_king=only_entering_king,
        score_scale=score_scale,
        input_scale=input_scale,
        memory_mb=memory_mb,
        average=average,
        validation=validation,
        split=split,
        seed=seed,
    )
    outcome, (first, *others) = shuffle(job, progress_bar), job.pieces()
    where = f"{first} to {others[-1].name}" if others else str(first)
    if validation:
        where += f", and {outcome.counts['validation']:,} of them in {job.outputs()[-1]}"
    filters.report(outcome, f"{where} (seed {outcome.seed})", as_json)
