"""`export` and `import`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import RunArgument, RunDir, ScoreScale
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.text import as_text

commands = typer.Typer()


@commands.command()
def export(
    run: RunArgument,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT",
            help="Ends in .hcpe3, .hcpe, .psv, .csa, .kif, .kifu or .sfen. KIF holds one game"
            " to a file, so with several games OUT becomes a folder.",
        ),
    ],
    generation: Annotated[
        str | None,
        typer.Option(
            metavar="RANGE", help="Only games whose newest model is in 7, 3:9, 3: or :9, say."
        ),
    ] = None,
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only this worker's games. Takes * and ?; may be repeated."
        ),
    ] = None,
    new: Annotated[
        bool,
        typer.Option("--new", help="Only games since the last --new with this format and filters."),
    ] = False,
    score_scale: ScoreScale = None,
) -> None:
    """Write a run's games for dlshogi, YaneuraOu or a GUI."""
    from kifumill.data.exporting import export_games
    from kifumill.data.progress import progress_bar
    from kifumill.data.selection import Selection, parse_generations
    from kifumill_core.formats.scores import check_scale

    scale = check_scale(score_scale)
    generations = None if generation is None else parse_generations(generation)
    selection = Selection(generations, tuple(sorted(set(map(as_text, worker or ())))))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is cleared away
    with progress_bar("Exporting") as on_progress:
        start_logging()
        report = export_games(
            RunFolder.open(run),
            out,
            selection,
            only_new=new,
            score_scale=scale,
            on_progress=on_progress,
        )
    where = f"the folder {out}" if out.is_dir() else out
    if report.written:
        print(f"Exported {_amount(report.games, report.positions)} to {where}.")
    for remark, games in report.remarks.items():
        print(f"{_count(games, 'game')} {remark}.")


@commands.command("import")
def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="hcpe3, hcpe, PSV, CSA, KIF or SFEN files, or folders of them."
        ),
    ],
    run: RunDir,
    score_scale: ScoreScale = None,
) -> None:
    """Add existing games and teacher positions to a run. A file that it has adds nothing."""
    from kifumill.data.importing import Importer, find_sources
    from kifumill.data.progress import progress_bar
    from kifumill_core.formats.scores import check_scale
    from kifumill_core.run.lock_check import check_locks

    scale = check_scale(score_scale)
    sources = find_sources(files)
    with progress_bar("Importing") as on_progress:
        start_logging()
        folder = RunFolder.create(run)
        check_locks(folder)
        report = Importer(folder, on_progress, scale).add_files(sources)
    print(f"Imported {_amount(report.games, report.positions)} into {run}.")
    if report.known_files:
        print(f"Passed over {_count(report.known_files, 'file')} that the run already has.")
    if report.bad_records:
        print(f"Skipped {_count(report.bad_records, 'bad record')}.")
    if report.refused or not (report.sound_files or report.known_files):
        failed = report.refused or sources
        others = f" and {_count(len(failed) - 1, 'other file')}" if len(failed) > 1 else ""
        raise KifumillError(f"could not import {failed[0]}{others}: correct the faults named above")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _amount(games: int, positions: int) -> str:
    return f"{_count(games, 'game')} ({_count(positions, 'position')})"
