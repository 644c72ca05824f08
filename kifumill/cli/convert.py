"""`kifumill convert`."""

from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli import filters
from kifumill.cli.options import AsJson
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals

commands = typer.Typer()


@commands.command()
def convert(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="hcpe3, hcpe, PSV, HCP, .pack, CSA, KIF, KI2, JKF or SFEN files, which may be"
            " compressed; or archives or folders of them.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Ends in .hcpe3, .hcpe, .hcp, .psv, .bin, .csa, .kif, .kifu or .sfen. KIF holds"
            " one game to a file, so with several games this becomes a folder.",
        ),
    ],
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
    memory_mb: filters.MemoryMb = 1024,
    as_json: AsJson = False,
) -> None:
    """Turn files of positions or games into another format. It goes on after a kill."""
    exit_on_signals(INTERRUPTED)
    from kifumill.data.convert.job import convert
    from kifumill.data.positions.request import Request
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    start_logging()
    request = Request(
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
    )
    outcome = convert(request, progress_bar)
    where = f"the folder {out}" if out.is_dir() else str(out)
    filters.report(outcome, where, as_json, is_marked=not out.is_dir())
